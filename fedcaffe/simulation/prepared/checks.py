"""Checks a project's net against its data, in both phases, and makes the Workload."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from typing import Sequence

from fedcaffe.config import feed
from fedcaffe.config.project import ProjectFiles
from fedcaffe.engines.engine import Engine
from fedcaffe.engines.kind import EngineKind
from fedcaffe.nets.fillers import Shape
from fedcaffe.nets.gradients import refuse_corrupted_gradients, refuse_missing_gradients
from fedcaffe.nets.graph import MODULE, NORMALIZE, Graph, Node, Probe, build_graph
from fedcaffe.nets.prototxt import NetFile, to_text
from fedcaffe.nets.schema import TEST, TRAIN, Message
from fedcaffe.nets.solver import Rule
from fedcaffe.nets.spec import Spec, require
from fedcaffe.nets.subsets import Frozen
from fedcaffe.nets.table import MAX_BLOB_VALUES, refuse_other_sections
from fedcaffe.nets.weights import Layout
from fedcaffe.nets.workload import PhaseNet, Workload
from fedcaffe.simulation.prepared import text
from fedcaffe.simulation.prepared.placeholder import Placeholder
from layers import CAFFE_LAYERS
from layers.data.batches import DataSettings, Source
from layers.data.normalizing import Normalize
from layers.loading.settings import InputError, S, suggest, validate
from layers.poisoning.poison import Poisoner, PoisonSettings
from layers.poisoning.triggers import WHOLE
from layers.user_code.study import UserCode

_DATA_LAYERS = f"{feed.DATA}, and no Data, ImageData or HDF5Data layer"
_TRIED_ROWS = 8
_CLASSIFYING = ("SoftmaxWithLoss", "Accuracy")


def build_workload(project: ProjectFiles, engine: Engine) -> Workload:
    probe, module = engine.prober(project.code), Placeholder(project.experiment, engine.kind)
    rule = Rule.of(project.solver, project.solver_path)
    train, poison = _build_side(project, TRAIN, engine.kind, probe, module)
    test, tested_poison = _build_side(project, TEST, engine.kind, probe, module)
    path = project.net.path
    drawn = [each and (each.trigger, each.target, each.sources) for each in (poison, tested_poison)]
    require(
        drawn[0] == drawn[1],
        f"{path}: both phases need the same trigger and target, and the same sources",
    )
    shapes = train.image_shape, test.image_shape
    require(shapes[0] == shapes[1], f"{path}: its phases have images of shapes {shapes}")
    sources = Source(train.data, training=True), Source(test.data, training=False)
    vocabularies = {source.dataset.arrays.vocabulary for source in sources}
    is_one_task = len(vocabularies) == 1 and train.tokens == test.tokens
    require(is_one_task, f"{path}: both phases need the same vocabulary, and the same classes")
    require(train.graph.losses(), f"{path}: the TRAIN net has no loss")
    refuse_corrupted_gradients(train.graph)
    refuse_missing_gradients(train.graph)
    architecture = module.architecture
    layout = architecture.layout if architecture else Layout.of(train.graph)
    require(layout.parameters, f"{path}: the TRAIN net has no parameters")
    if architecture is None:
        test = replace(test, graph=_sharing_weights(test.graph, train.graph))
    experiment, solver_text = project.experiment, to_text(project.solver)
    settings = experiment.precision, experiment.seed, project.code
    ways = experiment.kernels, architecture
    return Workload(train, test, Frozen.of(layout, {}), rule, solver_text, poison, *settings, *ways)


def _only(net: NetFile, kind: str) -> int | None:
    found = [index for index, layer in enumerate(net.message.layer) if feed.is_ours(layer, kind)]
    if len(found) > 1:
        raise InputError(f"{net.where(found[1])}: a second {kind} in one phase")
    return found[0] if found else None


def _settings(net: NetFile, index: int, kind: type[S]) -> S:
    where = net.where(index)
    return validate(kind, feed.read_param_str(net.message.layer[index], where), where)


def _build_side(
    project: ProjectFiles, phase: int, kind: EngineKind, probe: Probe, module: Placeholder
) -> tuple[PhaseNet, PoisonSettings | None]:
    net = project.net_in(phase)
    _clear_hints(net.message)
    _check_python_layers(net, project.code)
    data_index, poison_index = _only(net, feed.DATA), _only(net, feed.POISON)
    if data_index is None:
        raise InputError(
            f"{net.path}: the {'TEST' if phase else 'TRAIN'} net has no {_DATA_LAYERS}"
        )
    data = text.for_model(_settings(net, data_index, DataSettings), project.experiment, kind)
    poison = None if poison_index is None else _settings(net, poison_index, PoisonSettings)
    _refuse_unread_fields(net, phase)
    source = Source(data, training=phase == TRAIN)
    if tokens := source.dataset.tokens:
        kind.check_tokens()
        text.check_for_tokens(net, project.experiment, poison)
    if poison_index is not None and poison:
        try:
            poison = _fitted_poison(poison, source, net.message.layer[poison_index])
        except InputError as error:
            raise InputError(f"{net.where(poison_index)}: {error}") from error
    # Workers open the decoded copy at once, without looking through the user's folders again.
    seed = project.experiment.seed if data.seed is None else data.seed
    data = data.model_copy(update={"seed": seed, "root": str(source.dataset.folder)})

    def graph_for(rows: int) -> Graph:
        def describe(layer: Message, bottoms: Sequence[Shape]) -> Spec:
            if feed.is_ours(layer, feed.DATA):
                require((len(bottoms), len(layer.top)) == (0, 2), "takes no bottoms and two tops")
                require(rows * source.images[0].size <= MAX_BLOB_VALUES, "batch_size is too large")
                return Spec([(rows, *source.shape), (rows,)])
            if poison and feed.is_ours(layer, feed.POISON):
                require((len(bottoms), len(layer.top)) == (2, 2), "takes two bottoms and two tops")
                if not tokens:
                    Poisoner(poison, phase == TRAIN).check(bottoms[0][1:])
                return Spec(bottoms)
            if feed.is_ours(layer, feed.NORMALIZE):
                return _normalize_spec(layer, bottoms)
            if layer.type == MODULE:
                return module.spec(layer, bottoms, tokens)
            return probe(layer, bottoms)

        return module.filled(_with_native_nodes(build_graph(net, describe)), phase)

    graph = graph_for(data.batch_size)
    other_rows = 1 if data.batch_size > 1 else 2
    try:
        other = graph_for(other_rows)
    except InputError as error:
        raise InputError(f"{error} (on a batch of {other_rows}; batches vary in size)") from error
    for node in graph.nodes:
        same = all(
            graph.params[key].spec.shape == other.params[key].spec.shape for key in node.params
        )
        require(same, f"{node.where}: its weights' shape depends on the batch size, which varies")
    logits, labels = _scored(graph, net.path)
    poison_layer = None if poison_index is None else graph.nodes[poison_index]
    _check_labels(graph, graph.nodes[data_index], int(source.labels.max()))
    if poison and poison_layer:
        unknown = [label for label in poison.sources if label not in source.labels]
        require(not unknown, f"{poison_layer.where}: no example has the source classes {unknown}")
        _check_poison(graph, poison_layer, poison.label, logits, labels)
    # Caffe's layer starts on a participant, who must hold images.
    shares = Source(data, training=phase == TRAIN).shares
    if source.names and phase == TRAIN:
        data = data.model_copy(update={"participants": len(shares)})
    holder = next((id for id, share in enumerate(shares) if len(share)), 0)
    written = {**data.model_dump(mode="json"), "participant": holder}
    feed.write_param_str(net.message.layer[data_index], written)
    rowwise = _is_rowwise(graph, other, (data.batch_size, other_rows))
    layers = graph.nodes[data_index], poison_layer
    side = PhaseNet(to_text(net.message), graph, data, *layers, logits, labels, rowwise, tokens)
    return side, poison


def _fitted_poison(given: PoisonSettings, source: Source, layer: Message) -> PoisonSettings:
    """The settings for this data. The layer gets them too, where they had names."""
    text.require_plain_target(given, source.dataset)
    poison = given.fitted(source.dataset)
    if source.dataset.tokens:
        Poisoner(poison, training=False).draw(source.images[:_TRIED_ROWS], WHOLE)
    elif poison != given:
        feed.write_param_str(layer, poison.model_dump(mode="json"))
    return poison


def _normalize_spec(layer: Message, bottoms: Sequence[Shape]) -> Spec:
    require((len(bottoms), len(layer.top)) == (1, 1), "takes one bottom and one top")
    settings = validate(Normalize, feed.read_param_str(layer, "its"), "its param_str")
    return Spec(bottoms, {NORMALIZE: [terms.tolist() for terms in settings.terms(bottoms[0][1:])]})


def _with_native_nodes(graph: Graph) -> Graph:
    """So that the torch engine does not take a NormalizeLayer for a user's Python."""
    nodes = [replace(n, type=NORMALIZE) if NORMALIZE in n.attrs else n for n in graph.nodes]
    return replace(graph, nodes=tuple(nodes))


def _refuse_unread_fields(net: NetFile, phase: int) -> None:
    """Our two layers take their settings from `param_str` alone."""
    for index, layer in enumerate(net.message.layer):
        if not (feed.is_ours(layer, feed.DATA) or feed.is_ours(layer, feed.POISON)):
            continue
        try:
            refuse_other_sections(layer, ["python"])
            same_phase = not layer.HasField("phase") or layer.phase == phase
            require(same_phase, "its phase differs from the net's; use include { phase: ... }")
        except InputError as error:
            raise InputError(f"{net.where(index)}: {error}") from error


def _check_python_layers(net: NetFile, code: UserCode) -> None:
    folders = code.folders
    for index, layer in enumerate(net.message.layer):
        module, name = layer.python_param.module, layer.python_param.layer
        if layer.type == "Python" and module != "layers":
            code.admit(f"{module}:{name}")
        if module == "layers" and name not in CAFFE_LAYERS:
            hint = suggest(name, CAFFE_LAYERS)
            if hidden := next((f for f in folders if (f / "layers.py").is_file()), None):
                hint = f"; {hidden / 'layers.py'} has the name of FedCaffe's module, so rename it"
            raise InputError(f"{net.where(index)}: 'layers' has no '{name}'{hint}")


def _scored(graph: Graph, path: Path) -> tuple[str, str]:
    """The logits and labels that the last Accuracy layer reads, or else the heaviest loss."""
    scorers = [node for node in reversed(graph.nodes) if node.type in _CLASSIFYING]
    require(scorers, f"{path}: each phase needs a SoftmaxWithLoss or Accuracy layer on the logits")
    scorer = max(scorers, key=lambda node: (node.type == "Accuracy", node.loss_weights[0]))
    logits, labels = scorer.inputs
    maker = next(node for node in graph.nodes if logits in node.outputs)
    logits = maker.inputs[0] if maker.type == "Softmax" else logits
    shape = graph.shapes[logits]
    one_each = len(shape) >= 2 and math.prod(shape[2:]) == 1
    require(one_each, f"{scorer.where}: needs one row of scores an image, not shape {shape}")
    return logits, labels


def _check_labels(graph: Graph, data: Node, largest: int) -> None:
    # Caffe reads past the end of its memory on a label that is too large.
    for node in (node for node in graph.nodes if node.type in _CLASSIFYING):
        if data in graph.leading_to(node.inputs[1:]).nodes:
            classes = graph.shapes[node.inputs[0]][node.attrs["axis"]]
            problem = f"the data has label {largest}, the net {classes} outputs"
            require(largest < classes, f"{node.where}: {problem}")


def _check_poison(graph: Graph, layer: Node, target: int, logits: str, labels: str) -> None:
    classes = graph.shapes[logits][1]
    require(target < classes, f"{layer.where}: target {target} is not 0 to {classes - 1}")
    for top, value in zip(layer.outputs, (logits, labels)):
        read = {name for node in graph.leading_to([value]).nodes for name in node.inputs}
        require(top in {value, *read}, f"{layer.where}: the loss does not use both its tops")


def _clear_hints(net: Message) -> None:
    """Clear what changes no result here, and on which some builds of Caffe abort."""
    net.ClearField("force_backward")
    for layer in net.layer:
        for field, section in layer.ListFields():
            if field.name.endswith("_param") and hasattr(section, "engine"):
                section.ClearField("engine")


def _is_rowwise(graph: Graph, other: Graph, rows: tuple[int, int]) -> bool:
    batched: set[str] = set()
    for node in graph.nodes:
        if node.type in ("SoftmaxWithLoss", "EuclideanLoss", "Accuracy"):
            batched.update(node.outputs[1:])
            continue
        for value in node.outputs:
            shapes = graph.shapes[value], other.shapes[value]
            if [shape[:1] for shape in shapes] == [(rows[0],), (rows[1],)]:
                batched.add(value)
            elif batched.intersection(node.inputs) or shapes[0] != shapes[1]:
                return False
        if node.attrs.get("axis") == 0:
            return False
    return True


def _sharing_weights(test: Graph, train: Graph) -> Graph:
    """The test graph on the training graph's parameters, matched by layer name as Caffe does."""
    trained = {node.name: node.params for node in train.nodes}
    nodes = []
    for node in test.nodes:
        keys = trained.get(node.name, ())
        wanted = [test.params[key].spec.shape for key in node.params]
        found = [train.params[key].spec.shape for key in keys]
        require(wanted == found, f"{node.where}: has blobs {wanted} in TEST and {found} in TRAIN")
        nodes.append(replace(node, params=keys))
    return Graph(tuple(nodes), test.shapes, train.params)
