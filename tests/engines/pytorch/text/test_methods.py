"""Each method runs on text, or is refused by name."""

import numpy as np
import pytest

from fedcaffe.methods.attacks.sending import SENDINGS
from fedcaffe.methods.attacks.training import TRAININGS
from fedcaffe.methods.clients import CLIENTS
from fedcaffe.methods.repairs import REPAIRS
from layers import InputError
from tests.engines.pytorch.text.tiny import tiny_model
from tests.methods.quick import ATTACKS, DEFENDING
from tests.support import Case, each, final_weights
from tests.texts import LSTM, write_text_project

SGD = {"solver": {"type": "SGD", "base_lr": 0.5, "clip_gradients": 1}, "cohort": 7}
METHODS = {
    **{f"defence {name}": settings for name, settings in DEFENDING.items()},
    **{f"attack {name}": settings for name, settings in ATTACKS.items()},
    **{f"client {name}": {"client": name} for name in CLIENTS},
    **{f"sending {name}": {"attack.sending": name} for name in SENDINGS},
    **{f"repair {name}": {"repair": name} for name in REPAIRS},
    **{f"training {name}": {"attack.training": name} for name in TRAININGS},
}
FLIPPED = {"layers.poison.target": "loans", "layers.poison.sources": [2]}
METHODS["attack label_flip"] = {**ATTACKS["label_flip"], **FLIPPED}
OF_PIXELS = ("a3fl", "badnets", "blended", "cerberus", "edge_case", "iba", "semantic")
REFUSED = {
    **{f"attack {name}": f"{name} needs pixels" for name in OF_PIXELS},
    "client fedbn": "fedbn keeps BatchNorm",
    "defence mars": "mars reads convolutions",
}
pytestmark = pytest.mark.slow


class OnPretrainedTopics(Case):
    def write_project(self):
        write_text_project(".", tiny_model("bert"))

    @each(list(METHODS))
    def test(self, name):
        self.write_project()
        settings = {**SGD, **METHODS[name]}
        if name in REFUSED:
            self.assertRaisesRegex(InputError, REFUSED[name], self.simulation, settings)
            return
        run, (simulation, _) = self.train(settings), self.simulation(settings)
        self.assertTrue(np.isfinite(final_weights(run)).all())
        self.assertTrue((final_weights(run) != simulation.initial_weights()).any())
        self.assertEqual(sum(row["attack_success"] is not None for row in run.metrics), 3)


class OnNextWords(OnPretrainedTopics):
    def write_project(self):
        write_text_project(".", LSTM, next_words=True)
        self.edit("texts/train.csv", "debt", "loans")
