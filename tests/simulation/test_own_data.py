"""Data from a function or a table, of any shape, with owners and with normalising."""

from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

import fedcaffe
from fedcaffe.engines.tasks import Request
from fedcaffe.simulation.rounds.network import EngineNetwork
from layers.data import datasets
from layers.loading import python_objects
from tests.support import Case, caffe, final_weights, tiny_arrays

DENSE = 'layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc" inner_product_param { num_output: 4 weight_filler { type: "xavier" } } }\n'
FEATURES = {"name": "features", "parts": [{0: 3}, {1: -3}]}
MINE = """
import numpy as np

def load(split, root="data.npz"):
    open("calls", "a").write("x")
    data = np.load(root)
    return data[f"x_{split}"], data[f"y_{split}"]
"""


def pixels(split):
    arrays = tiny_arrays()
    return arrays[f"x_{split}"], arrays[f"y_{split}"]


def floats(split):
    images, labels = pixels(split)
    return images / 255, labels


def items(split):
    return [(Image.fromarray(image[0]), label) for image, label in zip(*pixels(split))]


def points(split, shape=(6,)):
    """Four clusters, of which features 0 and 1 say nothing."""
    random = np.random.RandomState(len(split))
    labels = np.arange(400) % 4
    inputs = random.normal(0, 0.3, (400, int(np.prod(shape))))
    inputs[np.arange(400), 2 + labels] += 2
    return inputs.reshape(400, *shape), labels, [f"site{row % 11}" for row in range(400)]


class Functions(Case):
    @pytest.mark.slow
    def test_arrays_floats_and_items_give_the_files_run(self):
        self.project()
        expected = self.train()
        for function in (pixels, floats, items, lambda split: iter(items(split))):
            self.assert_same_run(self.train(data=function, workers=2), expected)

    @pytest.mark.slow
    def test_a_named_function_is_called_once_a_split_and_travels_with_the_run(self):
        self.project()
        self.write("mine.py", MINE)
        self.succeed(
            "train", "--solver", ".", "--data", "mine:load", "--workers", 2, "--out", "run"
        )
        self.assertEqual(Path("calls").read_text(), "xx")
        Path("mine.py").unlink()
        self.succeed("train", "--resume", "--out", "run", "--rounds", 5, "--workers", 1)
        self.assert_same_run("run", self.train(rounds=5))

    @pytest.mark.once
    @pytest.mark.slow
    def test_a_sweep_calls_it_once_a_split(self):
        self.project()
        calls = []
        flags = {"solver": ".", "seeds": [1, 2], "workers": 1, "gpu": "none"}
        sweep = fedcaffe.sweep(data=lambda split: calls.append(split) or pixels(split), **flags)
        self.assertEqual(calls, ["train", "test"])
        self.assert_same_run(sweep.runs[0], self.train())

    def test_other_data_is_seen_by_the_next_run_and_refused_by_a_resume(self):
        self.project()
        images = {split: pixels(split) for split in ("train", "test")}
        first = self.train(data=lambda split: images[split], out="run")
        images["train"][0][0] ^= 1
        with self.assertRaisesRegex(fedcaffe.InputError, "data checksums was"):
            self.train(data=lambda split: images[split], out="run", resume=True)
        self.assertTrue(first.finished)

    def test_a_random_split_is_the_same_for_both_calls(self):
        def halves(split):
            rows = np.split(np.random.permutation(60), 2)[split == "test"]  # noqa: NPY002
            return rows[:, None] * 1.0, rows % 4

        arrays = datasets.load(python_objects.name_of(halves, {})).arrays
        self.assertEqual(len(np.union1d(arrays.train_images, arrays.test_images)), 60)

    def test_bad_functions_are_refused_before_any_work(self):
        class Augmented(list):
            def __getitem__(self, row):
                return np.random.default_rng().random(3), 0

        self.project()
        images, labels = pixels("train")
        for fragment, function in {
            r"split 'train': it raised ZeroDivisionError.*test_own_data.py": lambda split: 1 / 0,
            "unexpected keyword argument 'split'": lambda: None,
            "it must give .*, not a NoneType": lambda split: None,
            "do not say which is the input": lambda split: [{"image": 1}] * 5,
            "an item is 7": lambda split: [7] * 5,
            "whole numbers from 0, not 0.5": lambda split: (images, labels * 0 + 0.5),
            "whole numbers from 0, not <U3": lambda split: (images, ["cat"] * len(images)),
            "256 training images but 3 labels": lambda split: (images, labels[:3]),
            "item 1 is float64 of shape .2,.": lambda split: [(np.ones(n), 0) for n in range(1, 5)],
            "no fixed white": lambda split: [(Image.new("F", (8, 8)), 0)] * 5,
            "item 0 differs each time": lambda split: Augmented(range(9)),
            "data must be a path, or a function": (images, labels),
        }.items():
            with self.subTest(fragment), self.assertRaisesRegex(fedcaffe.InputError, fragment):
                self.train(data=function)
        self.assertFalse(Path("runs").exists())

    def test_floats_outside_the_triggers_range_draw_a_warning(self):
        self.project()
        np.savez("raw.npz", **{key: values * 1.0 for key, values in tiny_arrays().items()})
        errors = self.command("check", "--solver", ".", "--data", "raw.npz")[2]
        self.assertIn("1 for white, and the inputs go from 0 to", errors)

    @pytest.mark.slow
    def test_workers_map_one_copy(self):
        self.project()
        settings = {"layers.data": {"dataset": floats, "root": None}}
        simulation, engine = self.simulation(settings, workers=2)
        engine.train(simulation.initial_weights(), [simulation.roster.honest_task(1, 0)] * 20)
        file = str(simulation.source.dataset.folder / "train_images.npy")
        maps = [
            m
            for child in psutil.Process().children()
            for m in child.memory_maps()
            if m.path == file
        ]
        self.assertEqual([each.anonymous for each in maps], [0, 0])


class OtherShapes(Case):
    def setUp(self):
        super().setUp()
        self.project(body=DENSE)
        self.settings = {"layers.poison.trigger": FEATURES, "rounds": 8, "report": True}

    @pytest.mark.slow
    def test_vectors_sequences_and_volumes_learn_the_task_and_the_backdoor(self):
        for shape in ((6,), (2, 3), (1, 2, 3), (1, 2, 1, 3)):
            with self.subTest(shape):
                run = self.train(self.settings, data=lambda split, s=shape: points(split, s))
                self.assertGreater(run.metrics[-1]["accuracy"], 0.95)
                self.assertGreater(run.metrics[-1]["attack_success"], 0.8)
                self.assertTrue(run.finished)

    @pytest.mark.slow
    def test_a_table_with_owners_and_columns_by_name(self):
        inputs, labels, owners = points("train")
        rows = [",".join(map(str, [*x, y, owner])) for x, y, owner in zip(inputs, labels, owners)]
        self.write("d.csv", "\n".join(["a,b,c,d,e,f,y,site", *rows]))
        data = {"table": {"label": "y", "owner": "site"}, "partition": "natural", "root": "d.csv"}
        settings = {**self.settings, "layers.data": data, "attack.attackers": ["site10", 2]}
        by_index = self.train(settings)
        settings["layers.poison.trigger"] = {"name": "features", "parts": [{"a": 3}, {"b": -3}]}
        self.assert_same_run(self.train(settings), by_index)
        self.assertEqual(by_index.info["attackers"], [10, 2])
        self.write("other.csv", Path("d.csv").read_text().replace("a,b", "b,a"))
        self.assert_refused(["evaluate", by_index.path, "--data", "other.csv"], "number 0 is 'b'")
        simulation, _ = self.simulation(settings)
        held = simulation.source.pixels(simulation.source.shares[10])
        self.assertTrue(np.isin(held[:, 0], np.float32(inputs[10::11, 0])).all())
        self.assertIn("Attackers: site10 (", "\n".join(simulation.notices()))
        self.assertIn("participants has no effect: the data has 11 owners", simulation.warnings())
        for change, fragment in [
            ({"attack.attackers": ["site11"]}, "no participant 'site11'; did you mean"),
            ({"attack.attackers": ["site2", 2]}, "lists a participant twice"),
            (
                {"layers.poison.trigger": {"name": "features", "parts": [{"site": 1}]}},
                "no column 'site'",
            ),
            (
                {"layers.poison.trigger": {"name": "features", "parts": [{6: 1}]}},
                "no index from 0 to 5",
            ),
            ({"layers.poison.trigger": "pixels"}, "use the trigger named features"),
            ({"layers.data.flip": True}, "flips and crops need images"),
            ({"layers.data.table": {"owner": None, "drop": ["site"]}}, "have no owners"),
        ]:
            with self.subTest(fragment), self.assertRaisesRegex(fedcaffe.InputError, fragment):
                self.simulation({**settings, **change})


class Normalizing(Case):
    MEAN, STD = [0.5, 0.25, 0.1], [0.2, 0.5, 2]

    def setUp(self):
        super().setUp()
        self.project(channels=3)
        self.given = {"normalize": {"mean": self.MEAN, "std": self.STD}}

    def normalized(self, images):
        return np.float32(
            (images - np.reshape(self.MEAN, (3, 1, 1))) / np.reshape(self.STD, (3, 1, 1))
        )

    def test_it_comes_after_the_trigger_and_passes_gradients(self):
        (plain, plain_engine), (simulation, engine) = self.simulation(), self.simulation(self.given)
        weights, poison = plain.initial_weights(), plain.workload.poison
        images = poison.trigger.draw(plain.test_source.pixels(np.arange(9)), -1)
        (found,), *_ = engine.logits(weights, [Request(np.arange(9), (-1,), poison)])
        plain_net, net = EngineNetwork(plain, plain_engine, 1), EngineNetwork(simulation, engine, 1)
        self.assert_close(found, plain_net.logits(weights, self.normalized(images)))
        expected = plain_net.input_gradient(weights, self.normalized(images), 2)
        self.assert_close(
            net.input_gradient(weights, images, 2), expected / np.reshape(self.STD, (3, 1, 1))
        )
        self.assertEqual(simulation.workload.train.user_layers(), [])

    def test_training_equals_that_on_normalised_data(self):
        arrays = tiny_arrays(channels=3)
        clean = {"attack.attackers": 0, "rounds": 2}
        expected = self.train(
            clean,
            data=lambda split: (self.normalized(arrays[f"x_{split}"] / 255), arrays[f"y_{split}"]),
        )
        self.assert_close(
            final_weights(self.train({**clean, **self.given})), final_weights(expected)
        )

    def test_auto_is_stored_as_numbers_that_resume_repeat_and_deploy(self):
        self.train({"normalize": "auto"}, rounds=2, out="run")
        run = self.train({"normalize": "auto"}, out="run", resume=True)
        images = tiny_arrays(channels=3)["x_train"] / 255
        self.assert_close(run.settings["normalize.mean"], images.mean((0, 2, 3)), 1e-6)
        self.assert_close(run.settings["normalize.std"], images.std((0, 2, 3)), 1e-6)
        self.assert_same_run(self.train(solver="run/solver.prototxt"), run)
        self.assert_refused(["evaluate", "run", "--set", "normalize=null"], "mean 0 and std 1")
        net = caffe.Net("run/deploy.prototxt", caffe.TEST)
        net.forward(**{net.inputs[0]: images[:1]})
        self.assert_close(
            net.blobs["data"].data[0].T,
            (images[0].T - images.mean((0, 2, 3))) / images.std((0, 2, 3)),
        )

    def test_refusals(self):
        check = "check", "--solver", ".", "--set"
        self.assert_refused([*check, "normalize={mean: [1, 2], std: 1}"], "needs one number, or 3")
        self.assert_refused([*check, "normalize={mean: 0, std: 0}"], "greater than 0")
