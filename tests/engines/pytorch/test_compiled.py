"""A compiled step trains as PyTorch's own operations do, and only nets that suit it get one."""

from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fedcaffe.engines.pytorch.backend import TorchBackend
from fedcaffe.engines.pytorch.kernels import buffers, compiler, recording
from fedcaffe.engines.pytorch.kernels.pointwise import Dropout
from fedcaffe.engines.pytorch.training import compiled
from fedcaffe.engines.pytorch.training.compiled import CompiledTrainer
from fedcaffe.engines.pytorch.training.trainer import Trainer, trainer_for
from fedcaffe.engines.tasks import Request
from fedcaffe.methods.training import Hook, Proximal
from layers.data.batches import Examples, TrainingSet
from tests.engines.agreement.cases import layer
from tests.engines.agreement.test_kernels import convolution, dense, relu
from tests.support import BODY, Case

CPU = torch.device("cpu")
SAME = "kernel_size: 3 pad: 1"
RESIDUAL = (
    (convolution("a", "data", 16, SAME) + layer("BatchNorm", "", "a", "a", "an") + relu("a"))
    + (convolution("b", "a", 16, SAME, "") + relu("b"))
    + convolution("c", "b", 16, SAME)
    + (layer("Eltwise", "", "a c", "sum", "sum") + relu("sum"))
    + layer("Eltwise", "", "a sum b", "all", "all")
    + layer("Pooling", "pooling_param { pool: AVE kernel_size: 4 stride: 4 }", "all", "p", "p")
    + layer("Flatten", "", "p", "flat", "flat")
    + dense("fc", "flat", 4)
)
DROPPED = dense("wide", "data", 30) + layer("Dropout", "", "wide", "wide", "drop")
DROPPED += dense("fc", "wide", 4)


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.computing = set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if not function.is_view:
            self.computing.add(function.overloadpacket.__name__)
        return function(*arguments, **(options or {}))


class Compiled(Case):
    def tasks(self, simulation):
        roster = simulation.roster
        honest = [roster.honest_task(2, id) for id in range(3)]
        pixels = np.random.RandomState(0).rand(5, *simulation.workload.train.image_shape)
        extra = TrainingSet(Examples(pixels.astype(np.float32), np.arange(5) % 4))
        return [
            replace(honest[0], training_set=extra._replace(own=False)),
            *honest,
            roster.strike_task(2, roster.attackers[0]),
            replace(honest[0], hook=Hook(((Proximal(mu=1), {}),)), gradients=True),
            replace(honest[1], training_set=extra),
        ]

    def assert_trains_as_pytorch(self, settings=None):
        simulation, _ = self.simulation(settings)
        workload, weights = simulation.workload, torch.tensor(simulation.initial_weights())
        ours, plain = trainer_for(workload, CPU), Trainer(replace(workload, kernels=False), CPU)
        self.assertIsInstance(ours, CompiledTrainer)
        tasks = [replace(task, steps=min(task.steps, 5)) for task in self.tasks(simulation)]
        found = [ours.run(task, weights) for task in tasks]  # Later tasks leave these as they are.
        for task, finished in zip(tasks, found):
            for values, expected in zip(finished, plain.run(task, weights)):
                if expected is not None:
                    self.assert_close(values, expected)

    def test_plain_striking_and_hooked_tasks(self):
        self.project()
        self.assert_trains_as_pytorch()

    def test_shortcuts_batchnorm_and_a_bias_that_starts_at_zero(self):
        self.project(body=RESIDUAL, channels=3)
        self.assert_trains_as_pytorch({"solver.base_lr": 0.002, "attack.rate": 0.002})

    def test_each_way_to_feed_and_to_step(self):
        self.project(channels=3)
        for settings in (
            {"layers.data": {"flip": True, "crop_padding": 2}},
            {"normalize": {"mean": 0.3, "std": 2}, "layers.poison.sources": [0, 1]},
            {"solver.iter_size": 2, "solver.clip_gradients": 0.5},
            {"solver.type": "Nesterov"},
            {"solver": {"lr_policy": "step", "stepsize": 2, "gamma": 0.5}},
            {"layers.fc.param": [{"lr_mult": 2, "decay_mult": 50}, {"lr_mult": 0}]},
            {"layers.conv.param": [{"lr_mult": 0}, {"lr_mult": 0}]},
            {"layers.loss": {"loss_weight": [0.1], "loss_param": {"normalization": "NONE"}}},
        ):
            with self.subTest(settings), mock.patch.object(compiled, "_FED_FLOATS", 3500):
                self.assert_trains_as_pytorch(settings)

    def test_other_nets_keep_autograd(self):
        shared = 'param { name: "w" } inner_product_param { num_output: 4 }'
        twice = layer("InnerProduct", shared, "in", "again", "again")
        twice += layer("InnerProduct", shared, "again", "fc", "fc")
        for body, settings in (
            (dense("in", "data", 4) + twice, {}),
            (dense("in", "data", 4) + layer("TanH", "", "in", "t", "t") + dense("fc", "t", 4), {}),
            (BODY + dense("unused", "pool", 3), {}),
            (BODY, {"layers.loss.loss_param.ignore_label": 1}),
            (BODY, {"layers.fc.propagate_down": [False]}),
            (BODY, {"kernels": False}),
        ):
            self.project(body=body)
            workload = self.simulation(settings)[0].workload
            self.assertIsInstance(trainer_for(workload, CPU), Trainer)

    def trained(self, body, steps, **changes):
        self.project(body=body)
        simulation, _ = self.simulation()
        trainer = trainer_for(simulation.workload, CPU)
        task = replace(simulation.roster.honest_task(2, 0), steps=steps, **changes)
        weights = torch.tensor(simulation.initial_weights())
        return lambda weights=weights: trainer.run(task, weights)

    def test_a_step_is_one_call_once_it_is_recorded(self):
        train = self.trained(RESIDUAL, steps=12)
        first = train()
        run = recording.Recording.run
        counted = mock.patch.object(recording.Recording, "run", autospec=True, side_effect=run)
        with counted as calls, mock.patch.object(compiler.Kernel, "bound", None):
            self.assertTrue(torch.equal(train().updates, first.updates))
        self.assertEqual(calls.call_count, 12)

    def test_nothing_but_kernels_computes_while_a_step_is_recorded(self):
        watching, record = Watching(), recording.Recording.__init__

        def watched(*arguments):
            with watching:
                record(*arguments)

        with mock.patch.object(recording.Recording, "__init__", watched):
            for body in (BODY, RESIDUAL, DROPPED):
                self.trained(body, steps=3)()
        # It asks whether a bias is zero, as each step does.
        self.assertLessEqual(watching.computing, {"any", "_local_scalar_dense", "is_nonzero"})

    def test_what_the_buffers_held_does_not_matter(self):
        lent = buffers._lent

        def dirty(size):
            values = lent(size)
            values[:] = np.nan
            return values

        for body in (BODY, RESIDUAL, DROPPED):
            clean = self.trained(body, steps=4)()
            with mock.patch.object(buffers, "_lent", dirty):
                self.assertTrue(torch.equal(self.trained(body, steps=4)().updates, clean.updates))

    def test_a_diverged_participant_shows_and_leaves_nothing_behind(self):
        for body in (BODY, RESIDUAL):
            train = self.trained(body, steps=4)
            before = train().updates
            diverged = train(torch.full_like(before[0], float("inf")))
            self.assertTrue(diverged.traces[0, :, 0].isnan().all())
            self.assertTrue(torch.equal(train().updates, before))

    def test_scoring_and_training_share_buffers_and_leave_each_other_alone(self):
        self.project(body=RESIDUAL)
        simulation, _ = self.simulation()
        backend = TorchBackend(simulation.workload, CPU)
        backend.load(simulation.initial_weights())
        tasks, request = [simulation.roster.honest_task(2, 0)], Request(np.arange(9))
        found = [(backend.logits(request), backend.train(tasks).updates) for _ in range(3)]
        for logits, updates in found[1:]:
            np.testing.assert_array_equal(logits, found[0][0])
            np.testing.assert_array_equal(updates, found[0][1])

    def test_dropout_follows_the_round(self):
        images = TrainingSet(Examples(np.ones((8, 1, 8, 8), np.float32), np.zeros(8, int)), False)
        first, again, later = (
            self.trained(DROPPED, steps=1, round=round, training_set=images)().updates
            for round in (2, 2, 3)
        )
        self.assertTrue(torch.equal(first, again))
        self.assertFalse(torch.allclose(first, later))


class Masks(Case):
    def mask(self, seed, ratio=0.3):
        dropout = Dropout(ratio, torch.tensor([seed]).view(torch.float32))
        ones, passed = torch.ones(401, 499), torch.empty(401, 499)
        mask = dropout.forward([ones], ())
        dropout.backward(ones, [passed], (), adds=False)
        self.assertTrue(torch.equal(mask, passed))
        return mask.flatten().numpy()

    def test_the_share_that_is_dropped_and_the_gain_of_the_rest(self):
        for ratio in (0, 0.3, 0.9):
            mask = self.mask(5, ratio)
            self.assertAlmostEqual((mask == 0).mean(), ratio, delta=0.004)
            np.testing.assert_allclose(mask[mask != 0], 1 / (1 - ratio), rtol=1e-6)

    def test_neighbours_and_other_seeds_are_independent(self):
        mask, *others = map(self.mask, np.random.RandomState(0).randint(2**63, size=4).tolist())
        for other in [*others, *(np.roll(mask, shift) for shift in (1, 8, 16, 499))]:
            self.assertLess(abs(np.corrcoef(mask, other)[0, 1]), 0.01)
