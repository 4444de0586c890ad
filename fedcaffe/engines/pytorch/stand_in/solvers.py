"""`caffe.SGDSolver` and its relatives."""

from __future__ import annotations

from pathlib import Path
from typing import Callable

import torch

from fedcaffe.engines.pytorch.stand_in.net import Net
from fedcaffe.engines.pytorch.training.update import clip_factor, new_history, take_step
from fedcaffe.nets.caffemodel import blob_values, fill_blob
from fedcaffe.nets.schema import TEST, TRAIN, copy_of, enum_name, pb
from fedcaffe.nets.solver import Rule, read_solver, solver_nets
from fedcaffe.nets.spec import require


class SGDSolver:
    """As in pycaffe, the class decides the rule; only `get_solver` reads the file's `type`."""

    _type = "SGD"

    def __init__(self, path: str) -> None:
        self.param = settings = read_solver(Path(path))
        typed = copy_of(settings)
        typed.type = self._type
        self._rule = Rule.of(typed, path)
        is_binary = enum_name(settings, "snapshot_format") == "BINARYPROTO"
        require(is_binary, f"{path}: snapshot_format HDF5 is not implemented")
        require(not settings.snapshot_diff, f"{path}: snapshot_diff is not implemented")
        tests_are_timed = settings.test_interval > 0 or not settings.test_iter
        require(tests_are_timed, f"{path}: test_iter needs a test_interval")
        if settings.random_seed >= 0:
            torch.manual_seed(settings.random_seed)
        train, tests = solver_nets(settings, Path(path))
        tests += [train] * (len(settings.test_iter) - len(tests))
        states = list(settings.test_state) or [None] * len(tests)
        counted = len(tests) == len(states) == len(settings.test_iter)
        require(
            counted, f"{path}: each test net needs a test_iter, and a test_state if any has one"
        )
        self.net = Net(train.in_state(TRAIN, settings.train_state), TRAIN)
        self.test_nets = [Net(net.in_state(TEST, state), TEST) for net, state in zip(tests, states)]
        learnable = self.net.learnable()
        self._history = [new_history(self._rule, torch.from_numpy(b.data)) for b, _ in learnable]
        self._callbacks: list[tuple[Callable[[], None], Callable[[], None]]] = []
        self._iteration = self._stage = 0

    @property
    def iter(self) -> int:
        return self._iteration

    def add_callback(self, on_start: Callable[[], None], on_gradients: Callable[[], None]) -> None:
        self._callbacks.append((on_start, on_gradients))

    def step(self, iterations: int) -> None:
        for _ in range(iterations):
            self.net.clear_param_diffs()
            if self._iteration or self.param.test_initialization:
                self._test_if_due()
            for on_start, _on_gradients in self._callbacks:
                on_start()
            for _pass in range(self._rule.iter_size):
                self.net.forward()
                self.net.backward()
            for _on_start, on_gradients in self._callbacks:
                on_gradients()
            self._update()
            self._iteration += 1
            if self._snapshot_is_due():
                self.snapshot()

    def solve(self, resume_file: str | None = None) -> None:
        if resume_file is not None:
            self.restore(resume_file)
        self.step(self.param.max_iter - self._iteration)
        if self.param.snapshot_after_train and not self._snapshot_is_due():
            self.snapshot()
        if self.param.display and self._iteration % self.param.display == 0:
            self.net.forward()
        self._test_if_due()

    def _snapshot_is_due(self) -> bool:
        return bool(self.param.snapshot and self._iteration % self.param.snapshot == 0)

    def _test_if_due(self) -> None:
        if self.param.test_interval and self._iteration % self.param.test_interval == 0:
            for net, passes in zip(self.test_nets, self.param.test_iter):
                net.share_with(self.net)
                for _ in range(passes):
                    net.forward()

    def _update(self) -> None:
        rule, learnable = self._rule, self.net.learnable()
        self._stage = rule.stage_after(self._stage, self._iteration)
        rate = rule.rate(self._iteration, self._stage)
        gradients = [torch.from_numpy(blob.diff) for blob, _ in learnable]
        factor = torch.ones(())
        if rule.clip_gradients >= 0:
            factor = clip_factor(rule, sum((g.square().sum() for g in gradients), torch.zeros(())))
        for (blob, param), gradient, history in zip(learnable, gradients, self._history):
            gradient *= factor / rule.iter_size
            settings = self._iteration, rate * param.lr_mult, rule.weight_decay * param.decay_mult
            gradient.copy_(
                take_step(rule, torch.from_numpy(blob.data), gradient, history, *settings)
            )

    def _history_in_order(self) -> list[torch.Tensor]:
        return [values for moment in zip(*self._history) for values in moment]

    def snapshot(self) -> None:
        stem = f"{self.param.snapshot_prefix}_iter_{self._iteration}"
        state = pb.SolverState(
            iter=self._iteration, current_step=self._stage, learned_net=f"{stem}.caffemodel"
        )
        self.net.save(state.learned_net)
        for values in self._history_in_order():
            fill_blob(state.history.add(), values.numpy())
        Path(f"{stem}.solverstate").write_bytes(state.SerializeToString())

    def restore(self, path: str) -> None:
        state, history = (
            pb.SolverState.FromString(Path(path).read_bytes()),
            self._history_in_order(),
        )
        require(len(state.history) == len(history), f"{path}: its history is another solver's")
        if state.HasField("learned_net"):
            self.net.copy_from(state.learned_net)
        self._iteration, self._stage = state.iter, state.current_step
        for values, blob in zip(history, state.history):
            values.copy_(torch.from_numpy(blob_values(blob)).reshape(values.shape))


class NesterovSolver(SGDSolver):
    _type = "Nesterov"


class AdamSolver(SGDSolver):
    _type = "Adam"


class AdaGradSolver(SGDSolver):
    _type = "AdaGrad"


class RMSPropSolver(SGDSolver):
    _type = "RMSProp"


class AdaDeltaSolver(SGDSolver):
    _type = "AdaDelta"


_BY_TYPE = {kind._type: kind for kind in [SGDSolver] + SGDSolver.__subclasses__()}


def get_solver(path: str) -> SGDSolver:
    kind = Rule.of(read_solver(Path(path)), path).type
    require(kind in _BY_TYPE, f"{path}: Caffe has no solver {kind}; it is for federated runs")
    return _BY_TYPE[kind](path)
