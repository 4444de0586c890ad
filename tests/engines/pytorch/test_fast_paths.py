"""The rewrites and the regions give what the plain computation gives."""

import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from fedcaffe.engines import availability
from fedcaffe.engines.caffe.backend import CaffeBackend
from fedcaffe.engines.pytorch.backend import TorchBackend
from fedcaffe.engines.pytorch.graph import ops
from fedcaffe.engines.pytorch.scoring.evaluation import Evaluator
from fedcaffe.engines.pytorch.training.lanes import Lanes
from fedcaffe.engines.pytorch.training.trainer import Trainer
from fedcaffe.engines.tasks import Request
from fedcaffe.methods.attacks.training import Distance, Neurotoxin, Projection
from fedcaffe.methods.training import Hook
from fedcaffe.nets.graph import NORMALIZE
from fedcaffe.nets.table import LAYER_TYPES
from tests.engines.agreement.cases import layer
from tests.engines.agreement.test_agreement import small_resnet
from tests.engines.test_training import before_the_classifier
from tests.support import NORMED_BODY, Case, caffe, user_layer

CPU = torch.device("cpu")
POOLED = (
    layer("Convolution", "convolution_param { num_output: 20 kernel_size: 3 }", "data", "a", "a")
    + layer("ReLU", "", "a", "a", "relu")
    + layer("Pooling", "pooling_param { kernel_size: 2 stride: 2 }", "a", "pool", "pool")
    + layer("Convolution", "convolution_param { num_output: 18 kernel_size: 5 }", "pool", "b", "b")
    + layer("InnerProduct", "inner_product_param { num_output: 16 }", "b", "fc", "fc")
)


def random_body(seed):
    r, text, blob, side = random.Random(seed), "", "data", 24
    for index in range(5):
        top, kernel = f"b{index}", r.randint(1, 3)
        stride, pad = r.randint(1, 2) if side > 10 else 1, r.randrange(kernel)
        geometry = f"kernel_size: {kernel} stride: {min(stride, kernel)} pad: {pad}"
        same = "convolution_param { num_output: 3 kernel_size: 3 pad: 2 dilation: 2 }"
        choices = [
            layer(
                "Convolution",
                f"convolution_param {{ num_output: 3 kernel_size: {kernel} stride: {stride} pad: {pad} }}",
                blob,
                top,
                top,
            ),
            layer(
                "Pooling",
                f"pooling_param {{ pool: {r.choice(['MAX', 'AVE'])} {geometry} }}",
                blob,
                top,
                top,
            ),
            layer("Convolution", same, blob, f"{top}c", f"{top}c")
            + layer("Concat", "", f"{top}c {blob}", top, top),
            layer("TanH", "", blob, f"{top}t", f"{top}t")
            + layer("Eltwise", "", f"{blob} {top}t", top, top),
            layer("LRN", "", blob, f"{top}n", f"{top}n") + layer("Power", "", f"{top}n", top, top),
        ]
        text += r.choices(choices, [4, 3, 2, 2, 0.5])[0]
        for kind in r.choice(
            [["BatchNorm", "Scale", "ReLU"], ["BatchNorm"], ["ReLU"], ["PReLU"], []]
        ):
            text += layer(kind, "", top, top, f"{top}{kind}")
        blob, side = top, side // stride
    return text + layer("InnerProduct", "inner_product_param { num_output: 4 }", blob, "fc", "fc")


def random_weights(layout, seed=0):
    weights = np.random.RandomState(seed).uniform(-0.5, 0.5, layout.size).astype(np.float32)
    weights[layout.parameters :] += 1
    return weights


class Evaluation(Case):
    def assert_same_as_layer_by_layer(self, simulation, weights):
        model = simulation.workload
        request = Request(
            np.arange(5), (None, -1, *range(model.poison.trigger.part_count)), model.poison
        )
        results = []
        for backend in (TorchBackend(model, CPU), CaffeBackend(caffe, model, None)):
            backend.load(weights)
            results.append(backend.logits(request))
            backend.close()
        # Logit by logit, to float32's rounding, as a trigger may move them very little.
        np.testing.assert_allclose(*results, rtol=0, atol=3e-6 * np.abs(results[1]).max())

    @pytest.mark.slow
    def test_random_nets_and_triggers(self):
        for seed in range(30):
            r = random.Random(seed)
            self.project(
                body=random_body(seed), side=24, train=40, test=5, channels=r.choice([1, 3])
            )
            trigger = {"origin": [r.choice([0, 9, 20]), r.choice([0, 7, 19])]}
            trigger = r.choice(
                [trigger] * 4 + [{"name": "blend"}, {"name": "patch", "origin": [20, 3]}]
            )
            with self.subTest(seed):
                simulation, _ = self.simulation(
                    {"layers.poison.trigger": trigger, "attack.attackers": 0}
                )
                self.assert_same_as_layer_by_layer(
                    simulation, random_weights(simulation.workload.layout, seed)
                )

    def test_our_kernels_with_a_trigger_in_each_corner_and_in_the_middle(self):
        for body in (small_resnet(16), POOLED):
            self.project(body=body, side=22, train=40, test=5, channels=3)
            for origin in ([0, 0], [19, 0], [0, 17], [19, 17], [9, 8]):
                trigger = {"layers.poison.trigger.origin": origin, "attack.attackers": 0}
                simulation, _ = self.simulation(trigger)
                weights = random_weights(simulation.workload.layout)
                self.assert_same_as_layer_by_layer(simulation, weights)

    def test_a_layer_before_the_poison_layer(self):
        self.project(body=small_resnet(), side=16)
        self.edit("net.prototxt", 'bottom: "raw" bottom: "truth"', 'bottom: "dim" bottom: "truth"')
        dim = layer("Power", "power_param { scale: 0.5 }", "raw", "dim", "dim")
        self.edit("net.prototxt", 'layer {\n  name: "poison"', dim + 'layer {\n  name: "poison"')
        simulation, _ = self.simulation()
        self.assert_same_as_layer_by_layer(simulation, random_weights(simulation.workload.layout))

    def test_five_triggered_passes_over_mnistnet_cost_less_than_one_clean_pass(self):
        simulation, opened = self.simulation({"kernels": False}, "demo")
        work, convolve = [], torch.nn.functional.conv2d

        def counted(image, kernels, *rest):
            output = convolve(image, kernels, *rest)
            work.append(output.numel() * kernels[0].numel())
            return output

        costs = []
        with mock.patch.object(ops.F, "conv2d", counted):
            for parts in ((None,), (None, -1, 0, 1, 2, 3)):
                opened.logits(
                    simulation.initial_weights(),
                    [Request(np.arange(4), parts, simulation.workload.poison)],
                )
                costs.append(sum(work))
                work.clear()
        self.assertLess(costs[1], 1.5 * costs[0])

    def test_every_type_of_the_table_has_an_op(self):
        self.assertEqual(set(ops.OPS), {*LAYER_TYPES, NORMALIZE})


class OneAtATime(Case):
    def tasks(self, simulation):
        roster, size = simulation.roster, simulation.workload.layout.parameters
        mask = {"mask": (np.arange(size) % 3 > 0).astype(np.float32)}
        hook = Hook(((Distance(alpha=0.9), {}), (Neurotoxin(), mask), (Projection(radius=0.3), {})))
        strikes = [
            replace(roster.strike_task(2, attacker), hook=hook) for attacker in roster.attackers
        ]
        tasks = [*strikes, *(roster.honest_task(2, id) for id in range(5))]
        return sorted(
            (replace(task, gradients=True) for task in tasks), key=lambda task: -task.steps
        )

    def updates(self, settings):
        simulation, engine = self.simulation(settings)
        return engine.train(simulation.initial_weights(), self.tasks(simulation)).updates

    def test_nothing_waits_for_the_device(self):
        """A meta tensor has no values, so reading one on the host, or mixing devices, raises."""
        self.project(body=small_resnet(), side=12)
        simulation, _ = self.simulation(
            {"layers.data.flip": True, "attack.epochs": 1, "solver.clip_gradients": 1}
        )
        meta = torch.device("meta")
        weights = torch.zeros(simulation.workload.layout.size, device=meta)
        for task in self.tasks(simulation):
            finished = Trainer(simulation.workload, meta).run(task, weights)
            self.assertEqual(finished.updates.device, meta)
        evaluator = Evaluator(simulation.workload, meta)
        evaluator.load(weights)
        logits = evaluator.logits(
            Request(np.arange(9), (None, -1, 0), simulation.workload.poison), 4
        )
        self.assertEqual((logits.device, logits.shape), (meta, (3, 9, 4)))

    def test_lanes_leave_a_users_layer_to_it(self):
        self.project(body=before_the_classifier(user_layer("Gain", "pool", "mine", "2")))
        self.assertFalse(Lanes(self.simulation()[0].workload, CPU, 2).can_run)

    def test_reduced_precision_is_near_and_opt_in(self):
        self.project(body=NORMED_BODY)
        exact, reduced = self.updates({}), self.updates({"precision": "bfloat16"})
        self.assertFalse(np.allclose(reduced, exact, atol=1e-5))
        self.assert_close(reduced, exact, 0.2)


class BesideRealCaffe(Case):
    @pytest.mark.slow
    def test_the_engine_keeps_its_stand_in_in_a_child_process(self):
        self.project()
        alone = self.train()
        never_local = mock.patch("fedcaffe.engines.pytorch.kind.Local", None)
        with mock.patch.object(availability, "real_caffe", object), never_local:
            self.assert_same_run(self.train(engine="torch"), alone)


class Refusals(Case):
    def test_what_is_not_implemented_is_refused_by_name(self):
        check = ["check", "--solver", "solver.prototxt"]
        self.project(body=before_the_classifier(layer("MVN", "", "pool", "mine")))
        self.assert_refused(check, "'MVN' is not implemented in the torch engine")
        self.project()
        self.assert_refused(
            [*check, "--set", "layers.pool.pooling_param.pool=STOCHASTIC"], "STOCHASTIC"
        )
