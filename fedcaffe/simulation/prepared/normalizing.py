"""Applies the setting `normalize`, as a NormalizeLayer after the trigger."""

from __future__ import annotations

from dataclasses import replace

from fedcaffe.config import feed
from fedcaffe.config.project import ProjectFiles
from fedcaffe.nets.prototxt import NetFile
from fedcaffe.nets.schema import TRAIN, Message, copy_of, pb
from fedcaffe.nets.spec import require
from layers.data.batches import DataSettings, Source
from layers.loading.settings import validate


def with_normalizing(project: ProjectFiles) -> ProjectFiles:
    """Its files then hold the numbers, so that other test data is scaled as the training was."""
    given = project.experiment.normalize
    if given is None:
        return project
    train = project.net_in(TRAIN)
    layers = _ours(train, feed.DATA)
    if not layers:
        return project
    where = train.where(list(train.message.layer).index(layers[0]))
    data = validate(DataSettings, feed.read_param_str(layers[0], where), where)
    source = Source(data, training=True)
    require(not source.dataset.tokens, "normalize is for pixels and features, and the data is text")
    settings = given.completed(source.images)
    net = replace(project.net, message=copy_of(project.net.message))
    net = net if _ours(net, feed.NORMALIZE) else _with_layers(net)
    for layer in _ours(net, feed.NORMALIZE):
        feed.write_param_str(layer, settings.model_dump())
    experiment = project.experiment.model_copy(update={"normalize": settings})
    return replace(project, net=net, experiment=experiment)


def _ours(net: NetFile, kind: str) -> list[Message]:
    return [layer for layer in net.message.layer if feed.is_ours(layer, kind) and layer.top]


def _with_layers(net: NetFile) -> NetFile:
    """Each takes over the top of a poison layer or, without any, of a data layer."""
    makers = _ours(net, feed.POISON) or _ours(net, feed.DATA)
    placed = []
    for layer, place in zip(net.message.layer, net.places):
        added = [copy_of(layer)]
        if layer in makers:
            added[0].top[0] = f"{layer.top[0]}_before_normalizing"
            normalize = pb.LayerParameter(
                name="normalize",
                type="Python",
                bottom=added[0].top[:1],
                top=layer.top[:1],
                include=layer.include,
                exclude=layer.exclude,
                python_param={"module": "layers", "layer": feed.NORMALIZE},
            )
            added.append(normalize)
        placed += [(each, place) for each in added]
    return net.with_layers(placed)
