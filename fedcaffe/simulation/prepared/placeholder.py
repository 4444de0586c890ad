"""Fills a net's Module layer with the user's `model`."""

from __future__ import annotations

from typing import Sequence

from fedcaffe.config.experiment import ExperimentSettings
from fedcaffe.engines.kind import EngineKind
from fedcaffe.nets.architecture import Architecture, ModuleRequest
from fedcaffe.nets.fillers import Shape
from fedcaffe.nets.graph import MODULE, Graph
from fedcaffe.nets.schema import Message
from fedcaffe.nets.spec import Spec, require
from fedcaffe.nets.table import refuse_other_sections
from fedcaffe.nets.text_models import TextModel
from layers.loading.settings import InputError
from layers.text.rows import Tokens


class Placeholder:
    """The module is made once, when the shape of its images is first known."""

    def __init__(self, experiment: ExperimentSettings, kind: EngineKind) -> None:
        self._model, self._seed, self._kind = experiment.model, experiment.seed, kind
        self._output = experiment.model_output
        self.architecture: Architecture | None = None

    def spec(self, layer: Message, bottoms: Sequence[Shape], tokens: Tokens | None) -> Spec:
        if self._model is None:
            raise InputError("stands for a PyTorch module; name one with the setting model")
        require((len(bottoms), len(layer.top)) == (1, 1), "takes one bottom and one top")
        refuse_other_sections(layer, [])
        unread = layer.loss_weight or layer.propagate_down
        require(not unread, "takes no loss_weight or propagate_down")
        is_for_text = isinstance(self._model, TextModel)
        require(
            tokens or not is_for_text,
            f"model {self._model.name} is for text, and the data has none",
        )
        rows, *image_shape = bottoms[0]
        if self.architecture is None:
            name, arguments = self._model.name, self._model.arguments
            request = ModuleRequest(
                name, arguments, self._output, tuple(image_shape), self._seed, tokens
            )
            self.architecture = self._kind.describe_module(request)
        return Spec([(rows, *self.architecture.logits_shape(layer.phase))])

    def filled(self, graph: Graph, phase: int) -> Graph:
        if self.architecture is None:
            return graph
        for node in (node for node in graph.nodes if node.params):
            raise InputError(f"{node.where}: has blobs, and with model only the module may")
        count = [node.type for node in graph.nodes].count(MODULE)
        require(count == 1, f"model needs one layer that makes each phase's logits, not {count}")
        return self.architecture.put_in(graph, phase)
