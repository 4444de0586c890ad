"""What the torch engine does on a GPU, against one participant at a time on the CPU.

These run on the CPU device, and `tests/gpu` runs them again on a GPU.
"""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fedcaffe.engines.pytorch.backend import TorchBackend
from fedcaffe.engines.pytorch.device import devices
from fedcaffe.engines.pytorch.device.packing import Aligned
from fedcaffe.engines.pytorch.training import lanes
from fedcaffe.engines.pytorch.training.lanes import Lanes
from fedcaffe.engines.tasks import Request
from fedcaffe.engines.worker import Worker
from fedcaffe.methods.attacks.training import Distance, Neurotoxin, Projection
from fedcaffe.methods.defences import DEFENCES
from fedcaffe.methods.training import Hook, Training
from fedcaffe.simulation.rounds import cohort
from fedcaffe.simulation.rounds.round import run_round
from fedcaffe.simulation.rounds.state import ServerState
from layers.poisoning.triggers import Stamp, Stamps
from tests.engines.agreement.cases import layer
from tests.engines.agreement.test_agreement import small_resnet
from tests.engines.test_training import before_the_classifier
from tests.methods.quick import DEFENDING
from tests.support import BODY, NORMED_BODY, Case

CPU = torch.device("cpu")
DROPOUT_BODY = before_the_classifier(layer("Dropout", "", "pool", "mine", "mine"))


def smooth(body):
    """Without ReLU's kink, at which rounding may decide whether a unit gets a gradient."""
    return body.replace('type: "ReLU"', 'type: "TanH"').replace("pool: MAX", "pool: AVE")


class HalvedOnTheHost(Training):
    def adjust(self, gradient, update, arrays):
        gradient[: len(gradient) // 2] *= np.float32(0.5)


class OnADevice(Case):
    device, gpus = CPU, []

    def tasks(self, simulation, hooks=True):
        roster, size = simulation.roster, simulation.workload.layout.parameters
        mask = {"mask": (np.arange(size) % 3 > 0).astype(np.float32)}
        ours = Hook(((Distance(alpha=0.9), {}), (Neurotoxin(), mask), (Projection(radius=0.3), {})))
        tasks = [roster.strike_task(2, attacker) for attacker in roster.attackers]
        learned = Stamps(parts=(Stamp(np.array(0.3), np.ones(1)),))
        tasks += [replace(tasks[0], trigger=learned, part=-1, rate_factor=0.5)]
        if hooks:
            users = Hook(((HalvedOnTheHost(), {}),))
            tasks += [replace(tasks[0], hook=ours), replace(tasks[1], hook=users)]
        tasks += [roster.honest_task(2, id) for id in range(5)]
        tasks += [
            replace(tasks[-1], start=simulation.initial_weights() * 0.9),
            roster.task_on(2, simulation.source.examples_of(np.arange(13))),
        ]
        return [replace(task, gradients=True) for task in tasks]

    def backend(self, simulation, way, count=3):
        backend = TorchBackend(simulation.workload, CPU if way == "plain" else self.device)
        if way == "lanes":
            backend._lanes = Lanes(simulation.workload, self.device, count)
        backend.load(simulation.initial_weights())
        self.addCleanup(backend.close)
        return backend

    def assert_same_training(self, found, expected):
        for matrix, wanted in zip(found, expected):
            self.assertEqual(len(matrix), len(wanted))
            for row, wanted_row in zip(matrix, wanted):
                self.assert_close(row, wanted_row)


class SideBySide(OnADevice):
    def test_lanes_equal_training_one_by_one(self):
        self.project(body=smooth(small_resnet()), side=12)
        uneven = {"type": "Nesterov", "iter_size": 2, "clip_gradients": 1}
        adam = {"type": "Adam", "base_lr": 0.001, "delta": 0.01}
        for solver in ({}, uneven, adam):
            simulation, _ = self.simulation(
                {
                    "layers.poison.sources": [0, 1] if solver else [],
                    "solver": solver,
                    "layers.data": {"flip": True, "crop_padding": 2},
                    "attack.epochs": 2,
                }
            )
            tasks = self.tasks(simulation)
            expected = self.backend(simulation, "plain").train(tasks)
            with self.subTest(solver=solver):
                self.assert_same_training(self.backend(simulation, "lanes").train(tasks), expected)

    def test_a_lanes_result_depends_on_nothing_but_its_task(self):
        self.project(body=NORMED_BODY)
        simulation, _ = self.simulation({"layers.conv.param": [{"lr_mult": 2}, {"decay_mult": 0}]})
        tasks, backend = self.tasks(simulation), self.backend(simulation, "lanes")
        first = backend.train(tasks).updates
        np.testing.assert_array_equal(backend.train(tasks[::-1]).updates[::-1], first)
        with mock.patch.object(lanes, "_PAGE", 2):
            paged = self.backend(simulation, "lanes", count=1).train(tasks)
        np.testing.assert_array_equal(paged.updates, first)
        self.assert_same_training(paged, backend.train(tasks))

    def test_a_participants_dropout_masks_are_its_own(self):
        self.project(body=smooth(DROPOUT_BODY))
        simulation, _ = self.simulation()
        tasks = self.tasks(simulation, hooks=False)
        together = self.backend(simulation, "lanes").train(tasks).updates
        alone = [self.backend(simulation, "lanes").train([task]).updates[0] for task in tasks]
        self.assert_same_training([together], [alone])
        undropped, _ = self.simulation({"layers.mine.dropout_param.dropout_ratio": 0})
        self.assertFalse(np.allclose(self.backend(undropped, "lanes").train(tasks).updates, alone))

    def test_they_shrink_on_each_librarys_way_of_running_out_of_memory(self):
        self.project(body=smooth(NORMED_BODY))
        simulation, _ = self.simulation()
        tasks = self.tasks(simulation)
        expected = self.backend(simulation, "plain").train(tasks)
        for error in (
            torch.OutOfMemoryError("CUDA out of memory"),
            RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
            RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"),
        ):

            def small(lanes, tasks, weights, run=Lanes.run, error=error):
                if min(len(tasks), lanes.count) > 2:
                    raise error
                return run(lanes, tasks, weights)

            with mock.patch.object(Lanes, "run", small):
                found = self.backend(simulation, "lanes", 8).train(tasks)
            self.assert_same_training(found, expected)
        broken = mock.patch.object(Lanes, "run", side_effect=RuntimeError("illegal address"))
        with broken, self.assertRaisesRegex(RuntimeError, "illegal address"):
            self.backend(simulation, "lanes").train(tasks)

    def test_bfloat16_pools_over_an_edge(self):
        self.project(body=BODY.replace("kernel_size: 2", "kernel_size: 3 pad: 1"), side=16)
        (exact, _), (reduced, _) = self.simulation(), self.simulation({"precision": "bfloat16"})
        tasks, request = self.tasks(exact), Request(np.arange(9), (None, -1), exact.workload.poison)
        expected = self.backend(exact, "plain")
        for way in ("plain", "lanes"):
            backend = self.backend(reduced, way)
            self.assert_close(backend.train(tasks).updates, expected.train(tasks).updates, 0.2)
            self.assert_close(backend.logits(request), expected.logits(request), 0.05)

    def test_every_packed_blob_is_aligned(self):
        self.project(body=small_resnet(), side=12)
        workload = self.simulation()[0].workload
        layout = workload.layout
        weights = torch.randn(layout.size, device=self.device)
        for channels_last in (False, True):
            packing = Aligned(workload, self.device, channels_last)
            packed = packing.pack(weights)
            self.assertTrue(torch.equal(packing.unpack(packed), weights))
            for key, view in packing.views(packed).items():
                self.assertEqual(view.storage_offset() * 4 % 256, 0)
                self.assertTrue(torch.equal(view, layout.entries[key].of(weights)))


class Recording(TorchDispatchMode):
    """Like a CUDA graph: the same kernels on the same memory, without the Python that chose them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, kernel, types, arguments=(), options=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded} & set(
            kernel.tags
        )
        assert "lift_fresh" not in str(kernel), "a value comes from the host"
        results = kernel(*arguments, **options or {})
        if not kernel.is_view:
            self.calls.append((kernel, arguments, options or {}, results))
        return results

    @torch.no_grad()
    def replay(self):
        for kernel, arguments, options, results in self.calls:
            for place, new in zip(tree_leaves(results), tree_leaves(kernel(*arguments, **options))):
                if place is not None and place.data_ptr() != new.data_ptr():
                    place.data.copy_(new)


class Replays(OnADevice):
    @pytest.mark.slow
    def test_a_replayed_pass_gives_what_its_python_gives(self):
        replays = []

        def play(graphs, kind, work):
            if kind in graphs._captured:
                replays.append(graphs._captured[kind].replay())
                return
            with Recording() as graphs._captured[kind]:
                work()

        uneven = {"iter_size": 2, "clip_gradients": 1, "lr_policy": "exp", "gamma": 0.9}
        for body, solver in (
            (small_resnet(), uneven),
            (DROPOUT_BODY, {}),
            (BODY, {"type": "Adam"}),
        ):
            self.project(body=body, side=12)
            simulation, _ = self.simulation(
                {"solver": solver, "layers.data": {"flip": True, "crop_padding": 2}}
            )
            tasks = self.tasks(simulation)
            tasks = [*tasks, *tasks], [replace(task, gradients=False) for task in tasks]
            expected = list(map(self.backend(simulation, "lanes").train, tasks))
            with mock.patch.object(lanes._Graphs, "play", play):
                found = list(map(self.backend(simulation, "lanes").train, tasks))
            np.testing.assert_equal(found, expected)
        self.assertGreater(len(replays), 300)


class Choice(Case):
    def test_a_gpu_shares_its_memory(self):
        self.enter(mock.patch.object(Worker, "start", return_value=1))
        opened = self.enter(mock.patch.object(Worker, "open"))
        self.project()
        self.simulation(gpus=[0], sharers=3)
        self.assertEqual(opened.call_args.args[1], (0, 3))


class UpdatesOnTheDevice(OnADevice):
    def round(self, settings):
        settings = {"warmup.rounds": 0, "cohort": 7, **settings}
        simulation, engine = self.simulation(settings, gpus=self.gpus)
        engine._takes_cohorts = True  # As it does on a GPU.
        return run_round(simulation, engine, ServerState.first(simulation))

    @pytest.mark.slow
    def test_each_defence_decides_what_it_decides_on_the_host(self):
        self.project(body=NORMED_BODY)
        for name, kind in DEFENCES.items():
            settings = {**DEFENDING[name], "clip": 1, "attack.sending": "bounded"}
            with self.subTest(name):
                found = self.round(settings)
                self.assertEqual(isinstance(found.sent.updates, torch.Tensor), kind.reads_on_device)
                with mock.patch.object(cohort, "_stays_on_device", return_value=False):
                    expected = self.round(settings)
                self.assert_close(found.state.last_step, expected.state.last_step)
                for field in ("update_norms", "participant_weights", "distances"):
                    self.assert_close(
                        *(getattr(each.decision, field) for each in (found, expected))
                    )

    def test_a_diverged_update_is_left_out(self):
        self.project()
        outcome = self.round({"attack.rate": 1e30})
        self.assertEqual((outcome.decision.participant_weights == 0).sum(), 2)
        self.assertTrue(np.isfinite(outcome.state.weights).all())

    def test_a_users_subclass_gets_arrays(self):
        self.project()
        self.write("own.py", "from fedcaffe.defences import Mean\nclass Own(Mean): pass")
        self.assertIsInstance(self.round({"defence": "own:Own"}).sent.updates, np.ndarray)


class Switches(Case):
    def test_precision_is_set_beside_a_programs_own_switches_and_put_back(self):
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        self.addCleanup(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        matmul.fp32_precision = "tf32"
        before = matmul.fp32_precision, cudnn.conv.fp32_precision, cudnn.deterministic
        with devices.arithmetic(torch.device("cuda"), "float32"):
            self.assertEqual((matmul.fp32_precision, cudnn.conv.fp32_precision), ("ieee", "ieee"))
        after = matmul.fp32_precision, cudnn.conv.fp32_precision, cudnn.deterministic
        self.assertEqual(after, before)
