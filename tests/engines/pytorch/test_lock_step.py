"""Each engine against a plain PyTorch loop, on the same weights and batches.

Where two values in a pooling window are within rounding of each other, either may win, and one such
flip moves an update by about 1e-3. So every task must agree on a smooth twin of MnistNet, and on
MnistNet itself, where about one task in four meets a flip, those of three seeds in nine.
"""

import itertools
import pickle
import unittest
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks.models import MnistNet
from fedcaffe.config.dba.checkpoints import to_state_dict
from fedcaffe.simulation.rounds.cohort import Hooks, train_cohort
from fedcaffe.simulation.rounds.state import ServerState
from tests.support import CAFFE_PYTHON, Case, python, relative_error

SETTINGS = {"layers.data.participants": 80, "attack.epochs": 5, "attack.rate": 0.02}
SMOOTH = {
    **SETTINGS,
    **{f"layers.relu{index}.type": "TanH" for index in (1, 2, 3)},
    **{f"layers.pool{index}.pooling_param.pool": "AVE" for index in (1, 2)},
}
ON_CAFFE = """
import numpy, pickle
from fedcaffe.config.project import read_project
from fedcaffe.engines.engine import Engine
from fedcaffe.simulation.prepared.setup import prepare

settings, weights, tasks = pickle.load(open("given", "rb"))
with Engine("caffe", [], 1) as engine:
    engine.open(prepare(read_project("demo", settings=settings), engine).workload)
    trained = engine.train(numpy.float32(weights), tasks)
pickle.dump([trained.updates.tolist(), trained.gradients.tolist()], open("found", "wb"))
"""


class SmoothNet(MnistNet):
    def forward(self, x):
        for convolution in (self.conv1, self.conv2):
            x = F.avg_pool2d(convolution(x).tanh(), 2)
        return self.fc2(self.fc1(x.flatten(1)).tanh())


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).numpy()


def plain_loop(simulation, task, net, rate, epochs, milestones=(), pixels=(), mask=None):
    """The update and the summed gradients. Only the weights and batches are FedCaffe's."""
    start, nesterov = simulation.initial_weights(), simulation.workload.rule.type == "Nesterov"
    state = to_state_dict(start, simulation.workload.layout)
    net.load_state_dict({name: torch.tensor(values) for name, values in state.items()})
    decay = 5e-4 if mask is None else 0
    optimizer = torch.optim.SGD(net.parameters(), rate, 0.9, weight_decay=decay, nesterov=nesterov)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones, gamma=0.1)
    batches, summed = simulation.source.batches(task.participant, task.round), 0
    count = -(
        -simulation.roster.sizes[task.participant] // simulation.workload.train.data.batch_size
    )
    for _ in range(epochs):
        for batch in itertools.islice(batches, count):
            images = torch.tensor(simulation.source.images[batch.indices]) / 255
            labels = torch.tensor(simulation.source.labels[batch.indices])
            for row, column in pixels:
                images[: simulation.workload.poison.per_batch, :, row, column] = 1
                labels[: simulation.workload.poison.per_batch] = 2
            optimizer.zero_grad()
            F.cross_entropy(net(images), labels).backward()
            summed = summed + flat(parameter.grad for parameter in net.parameters())
            if mask is not None:
                shares = mask.split([parameter.numel() for parameter in net.parameters()])
                for parameter, share in zip(net.parameters(), shares):
                    parameter.grad *= share.view_as(parameter)
            optimizer.step()
        scheduler.step()
    return flat(net.parameters()) - start, summed


class LockStep(Case):
    def tasks(self, simulation):
        roster = simulation.roster
        tasks = [roster.honest_task(11, 0), roster.strike_task(11, roster.attackers[0])]
        return [replace(task, gradients=True) for task in tasks]

    def errors(self, simulation, tasks, updates, gradients, net=SmoothNet):
        """Of the honest update and summed gradients, then of the attacker's."""
        pixels = [(0, column) for column in range(4)]
        honest = plain_loop(simulation, tasks[0], net(), 0.1, 1)
        strike = plain_loop(simulation, tasks[1], net(), 0.02, 5, [1, 4], pixels)
        found = updates[0], gradients[0], updates[1], gradients[1]
        return np.array(list(map(relative_error, found, (*honest, *strike))))

    def engines_errors(self, simulation, engine, **options):
        tasks = self.tasks(simulation)
        trained = engine.train(simulation.initial_weights(), tasks)
        return self.errors(simulation, tasks, trained.updates, trained.gradients, **options)

    def test_the_torch_engine(self):
        for kind in ("SGD", "Nesterov"):
            with self.subTest(kind=kind):
                simulation, engine = self.simulation({**SMOOTH, "solver.type": kind}, "demo")
                self.assertLess(self.engines_errors(simulation, engine).max(), 1e-4)

    @pytest.mark.slow
    def test_mnistnet_itself(self):
        simulations = (self.simulation({**SETTINGS, "seed": seed}, "demo") for seed in range(9))
        errors = [self.engines_errors(*opened, net=MnistNet) for opened in simulations]
        self.assertLess(np.sort(errors, axis=0)[2].max(), 1e-4)

    @unittest.skipUnless(CAFFE_PYTHON, "real Caffe is not installed")
    @pytest.mark.slow
    def test_real_caffe(self):
        simulation, _ = self.simulation(SMOOTH, "demo")
        tasks = self.tasks(simulation)
        given = SMOOTH, simulation.initial_weights().tolist(), tasks
        (self.folder / "given").write_bytes(pickle.dumps(given, protocol=4))
        result = python("-c", ON_CAFFE, executable=CAFFE_PYTHON)
        self.assertEqual(result.returncode, 0, result.stderr[-3000:])
        found = pickle.loads((self.folder / "found").read_bytes())
        self.assertLess(self.errors(simulation, tasks, *found).max(), 1e-4)

    def test_neurotoxin(self):
        settings = {
            **SMOOTH,
            "warmup.rounds": 0,
            "layers.data.batch_size": 256,  # One batch, so the clean gradient has no order.
            "solver.weight_decay": 0,  # We mask it, and the authors do not.
            "attack.method": "neurotoxin",
            "attack.attackers": 1,
            "attack.shots": "multi",
            "attack.start": 1,
            "attack.rate_drops": False,
        }
        simulation, engine = self.simulation(settings, "demo")
        sent = train_cohort(simulation, engine, ServerState.first(simulation), Hooks()).sent
        task = simulation.roster.strike_task(1, simulation.roster.attackers[0])
        clean = torch.tensor(plain_loop(simulation, task, SmoothNet(), 0, 1)[1])
        mask = torch.ones_like(clean)
        mask[clean.abs().topk(len(clean) // 20).indices] = 0
        pixels = [(row, column) for row in (0, 3) for column in (0, 1, 2, 3, 6, 7, 8, 9)]
        expected, _ = plain_loop(simulation, task, SmoothNet(), 0.02, 5, (), pixels, mask)
        self.assertLess(relative_error(sent.updates[sent.striking][0], expected), 1e-4)

    def test_caffes_own_momentum_is_out_of_step(self):
        simulation, engine = self.simulation({**SMOOTH, "attack.momentum_drops": False}, "demo")
        honest, _, strike, _ = self.engines_errors(simulation, engine)
        self.assertLess(honest, 1e-4)
        self.assertGreater(strike, 0.1)
