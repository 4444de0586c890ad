"""Plans a training pass on our kernels alone: each layer forward, the loss, and each backward."""

from __future__ import annotations

import math
from collections import Counter
from typing import Collection, Mapping, NamedTuple, Sequence

from torch import Tensor

from fedcaffe.engines.pytorch.graph.program import Program
from fedcaffe.engines.pytorch.kernels import buffers, pointwise
from fedcaffe.engines.pytorch.kernels.flattening import Flattening
from fedcaffe.engines.pytorch.kernels.loss import Scored, softmax_loss
from fedcaffe.engines.pytorch.kernels.operation import Operation
from fedcaffe.nets.graph import NORMALIZE, Graph, Node
from fedcaffe.nets.table import LAYER_TYPES
from fedcaffe.nets.workload import PhaseNet


class PassMemory(NamedTuple):
    """What a pass reads and writes. It stays in its place from one pass to the next."""

    fed: Mapping[str, Tensor]
    """The batch, by value."""
    params: Mapping[str, Tensor]
    gradients: Mapping[str, Tensor]
    seeds: Tensor
    """A row of 64 bits for each Dropout."""
    trace: Tensor
    """It gets the loss, and how many images were right."""


class _Done(NamedTuple):
    node: Node
    operation: Operation
    keys: Sequence[str | None]
    shapes: list[Sequence[int]]


class PassPlan:
    """A TRAIN net in three parts: the layers that prepare images, the body, and the loss."""

    def __init__(self, side: PhaseNet, program: Program, learned: Collection[str]) -> None:
        self._side, self._graph, self._learned = side, program.graph, set(learned)
        self._spent = program.spent
        self.feed: list[Node] = []
        """They have no weights and keep rows apart, so they can run on many batches at once."""
        fed, rest = set(side.data_layer.outputs), []
        for node in program.nodes:
            is_feeding = node.name == program.poison_name or _only_prepares(node)
            if is_feeding and fed.issuperset(node.inputs):
                self.feed.append(node)
                fed.update(node.outputs)
            else:
                rest.append(node)
        self.body, self._loss = rest[:-1], rest[-1]
        self.fed_values = sorted(fed.intersection(value for node in rest for value in node.inputs))
        self.dropouts = [node.name for node in self.body if node.type == "Dropout"]
        self._moving: set[str] = set()
        """The values that have a gradient."""
        for node in self.body:
            if self._moving.intersection(node.inputs) or self._learned.intersection(node.params):
                self._moving.update(node.outputs)

    def is_possible(self) -> bool:
        """Whether kernels can do all of it, and each learned blob gets exactly one gradient."""
        nodes = [*self.body, self._loss]
        needed = {node.name for node in self._graph.leading_to(self._loss.outputs).nodes}
        uses = Counter(key for node in self.body for key in node.params)
        flows = [pair for node in nodes for pair in zip(node.inputs, node.propagate_down)]
        return (
            self._side.rowwise
            and self._has_plain_loss()
            and all("kernel" in node.attrs or _is_simple(node, self._graph) for node in self.body)
            and all(node.name in needed for node in nodes)
            and all(uses[key] == 1 for key in self._learned)
            and not any(value in self._moving and not is_open for value, is_open in flows)
        )

    def _has_plain_loss(self) -> bool:
        side, loss = self._side, self._loss
        return (
            loss.type == "SoftmaxWithLoss"
            and loss.inputs == (side.logits, side.labels)
            and tuple(side.graph.losses()) == loss.outputs
            and (loss.attrs["axis"], loss.attrs["ignore"], loss.attrs["tops"]) == (1, None, 1)
            and math.prod(side.graph.shapes[side.logits][2:]) == 1
            and side.logits in self._moving
            and side.labels in self.fed_values
        )

    def run(self, memory: PassMemory) -> None:
        """Call the kernels of one pass. Each buffer is dropped as soon as nothing needs it."""
        values, done = dict(memory.fed), []
        for node in self.body:
            operation, keys = self._operation(node, memory)
            blobs = [None if key is None else memory.params[key] for key in keys]
            inputs = [values[value] for value in node.inputs]
            values[node.outputs[0]] = operation.forward(inputs, blobs)
            if node.outputs[0] in self._moving:
                done.append(_Done(node, operation, keys, [each.shape for each in inputs]))
            for value in self._spent[node.name]:
                del values[value]
        gradients = {self._side.logits: self._loss_gradient(values[self._side.logits], memory)}
        while done:
            self._backward(done.pop(), gradients, memory)

    def _operation(self, node: Node, memory: PassMemory) -> tuple[Operation, Sequence[str | None]]:
        if "kernel" in node.attrs:
            operation, keys = node.attrs["kernel"](node, memory.params, True)
            return operation, keys
        if node.type == "Dropout":
            seed = memory.seeds[self.dropouts.index(node.name)]
            return pointwise.Dropout(node.attrs["ratio"], seed), ()
        if node.type == "ReLU":
            return pointwise.Rectifier(node.attrs["negative_slope"]), ()
        return Flattening() if node.type == "Flatten" else pointwise.Sum(), ()

    def _loss_gradient(self, logits: Tensor, memory: PassMemory) -> Tensor:
        (weight,) = self._side.graph.losses().values()
        divisor = 1 if self._loss.attrs["divisor"] == "NONE" else len(logits)
        batch = Scored(len(logits), logits.shape[1], logits, memory.fed[self._side.labels])
        gradient = buffers.empty_values(*logits.shape)
        softmax_loss(batch, weight / divisor, gradient, memory.trace)
        return gradient

    def _backward(self, done: _Done, gradients: dict[str, Tensor], memory: PassMemory) -> None:
        node, operation = done.node, done.operation
        adds = operation.can_add and node.inputs[0] in gradients
        of_inputs = [
            buffers.empty_values(*shape) if value in self._moving else None
            for value, shape in zip(node.inputs, done.shapes)
        ]
        if adds:
            of_inputs[0] = gradients.pop(node.inputs[0])
        of_blobs = [None if key is None else memory.gradients.get(key) for key in done.keys]
        operation.backward(gradients.pop(node.outputs[0]), of_inputs, of_blobs, adds)
        for value, found in zip(node.inputs, of_inputs):
            if found is not None and value in gradients:
                pointwise.increase(gradients[value], found)
            elif found is not None:
                gradients[value] = found


def _only_prepares(node: Node) -> bool:
    if node.type not in LAYER_TYPES:
        return node.type == NORMALIZE
    return LAYER_TYPES[node.type].pointwise and not node.params and node.type != "Dropout"


def _is_simple(node: Node, graph: Graph) -> bool:
    """Whether it has a kernel that only a planned pass uses, as PyTorch's is as quick to call."""
    if node.type == "Flatten":
        return len(graph.shapes[node.outputs[0]]) == 2 and node.attrs["start"] == 1
    if node.type == "Eltwise":
        return node.attrs["operation"] == "SUM" and set(node.attrs["coefficients"]) == {1}
    return node.type in ("ReLU", "Dropout")
