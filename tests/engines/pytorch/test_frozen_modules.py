"""A module's frozen tensors stay out of the weight vector, whether it is traced or not."""

import pytest
import torch
from torch import nn

from fedcaffe import RunError
from tests.support import Case, each, final_weights


class Head(nn.Module):
    def __init__(self, idle=0, branches=False):
        super().__init__()
        self.body, self.head = nn.Linear(64, 16).requires_grad_(False), nn.Linear(16, 4)
        self.branches = branches
        if idle:
            self.idle = nn.Parameter(torch.ones(idle), requires_grad=False)

    def forward(self, x):
        if self.branches and x.sum() < 0:
            x = -x
        return self.head(self.body(x.flatten(1)).tanh())


class Drifting(Head):
    steps = 0

    def forward(self, x):
        self.steps += self.training
        if self.steps > 4:
            with torch.no_grad():
                self.body.bias += 1
        return super().forward(x)


class FrozenModules(Case):
    def setUp(self):
        super().setUp()
        self.project()

    @each([False, True])
    def test_an_unused_tensor_changes_nothing_and_is_in_the_final_model(self, branches):
        settings = {"defence": "flame", "attack.training": "neurotoxin"}
        without, run = (
            self.train(settings, model=lambda idle=idle: Head(idle, branches)) for idle in (0, 999)
        )
        self.assertEqual(run.info["model"].startswith("traced"), not branches)
        self.assert_same_run(run, without)
        self.assertEqual(len(final_weights(run)), 16 * 4 + 4)
        net = Head(999)
        net.load_state_dict(torch.load(run.path / "final.pt"))
        self.assertTrue((net.idle == 1).all())

    def test_one_that_moves_after_all_stops_the_run(self):
        with pytest.raises(RunError, match="changed or thawed 'body.bias'"):
            self.train(model=lambda: Drifting(branches=True))
