"""Images of the attackers' own: from `attack.extra_data`, or reserved from the training split."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from fedcaffe.config import feed
from fedcaffe.config.project import ProjectFiles
from fedcaffe.methods.attacks.base import Adversary, Preview
from fedcaffe.methods.attacks.calls import Reserved, reserve_of
from fedcaffe.methods.network import as_examples
from fedcaffe.methods.state import own_copy
from fedcaffe.nets.schema import copy_of
from fedcaffe.nets.spec import require
from fedcaffe.nets.workload import Workload
from layers.data import datasets
from layers.data.batches import Examples, Source
from layers.data.datasets.arrays import as_served
from layers.loading.plugins import calling, overrides
from layers.loading.settings import InputError


def own_images(project: ProjectFiles, workload: Workload) -> Reserved | None:
    """The adversary also checks what it is to work on."""
    attack, poison = project.experiment.attack, workload.poison
    from_file = _read(attack.extra_data, workload) if attack.extra_data else None
    if poison is None:
        looks = overrides(attack.method, Adversary, "check", "reserve")
        require(not looks, f"attack.method: {attack.method.name} needs a {feed.POISON} in the net")
        return from_file
    source = Source(workload.train.data, training=True)
    preview = Preview(source.labels, source.pixels, poison.label, poison.trigger)
    with calling(attack.method, "check"):
        attack.method.check(own_copy(preview))
    return from_file or reserve_of(attack.method, preview, workload.test)


def _read(name: str, workload: Workload) -> Reserved:
    require(Path(name).is_file(), f"attack.extra_data: {name} is no .npz file")
    dataset, side = datasets.load("auto", name), workload.test

    def examples(split: str) -> Examples:
        images, labels = dataset.split(split)
        return as_examples(as_served(images), labels, side)

    try:
        return Reserved([], examples("train"), examples("test"))
    except InputError as error:
        raise InputError(f"attack.extra_data: {name}: {error}") from error


def withholding(project: ProjectFiles, workload: Workload, indices: list[int]) -> ProjectFiles:
    """Its files then list the images, so that only runs without them share a warm-up."""
    withheld = sorted({*indices, *(workload.train.data.withheld or ())})
    net = replace(project.net, message=copy_of(project.net.message))
    for layer in net.message.layer:
        if feed.is_ours(layer, feed.DATA) and feed.trains(layer):
            feed.write_param_str(layer, {**feed.read_param_str(layer, ""), "withheld": withheld})
    return replace(project, net=net)
