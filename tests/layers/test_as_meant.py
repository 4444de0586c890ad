"""Data is read as it was meant, or refused."""

import importlib.util
import unittest
from pathlib import Path

import numpy as np
import pandas as pd

import fedcaffe
from layers import InputError
from layers.data import datasets
from layers.data.datasets.table_settings import TableSettings
from tests.support import ENGINE, Case, each, final_weights, tiny_arrays

ARRAYS = tiny_arrays()
ROWS = "x,y\n1,0\n2,1\n"


class Tables(Case):
    def load(self, train, test=None, **settings):
        self.write("data/train.csv", train)
        self.write("data/test.csv", test or train)
        return self.read(**settings)

    def read(self, **settings):
        return datasets.load(
            "auto", "data", table=TableSettings(**{"label": "y", **settings})
        ).arrays

    def assert_refuses(self, pattern, *arguments, **settings):
        self.assertRaisesRegex(InputError, pattern, self.load, *arguments, **settings)

    def test_an_old_copy_beside_the_file_is_not_read(self):
        self.write("data/train.old.csv", "x,y\n7,0\n8,1\n")
        self.assertEqual(self.load(ROWS).train_images.tolist(), [[1], [2]])
        self.write("data/train.tsv", ROWS)
        self.assert_refuses("has train.csv and train.tsv", ROWS)

    def test_a_sign_that_could_mark_thousands_is_refused_until_a_setting_tells(self):
        text = "x;y\n950;0\n1.200;1\n12.500;0\n"
        self.assert_refuses("'1.200' in column 'x', which is ambiguous.*table.decimal", text)
        self.assertEqual(self.load(text, decimal=",").train_images.max(), 12500)
        self.assertEqual(self.load(text, decimal=".").train_images.min(), np.float32(1.2))

    @each(['x,y\n"4,189.25",0\n3,1\n', "x;y\n4.189,25;0\n3;1\n", "X,Y\n4189.25,0\n3,1\n"])
    def test_thousands_and_capitals(self, text):
        self.assertEqual(self.load(text).train_images.tolist(), [[4189.25], [3]])

    def test_signs_that_disagree_are_refused(self):
        self.assert_refuses("row 3 has '3.5'", "x;y\n1,5;0\n2,5;1\n3.5;1\n")

    def test_stray_quotes_and_a_row_cut_short_are_refused_by_row(self):
        notes = ["a", '"b', "c", "d", 'e"', "f", "g"]
        text = "x,note,y\n" + "".join(f"{n},{note},{n % 2}\n" for n, note in enumerate(notes))
        self.assert_refuses("row 2 has a quote that does not close", text, drop=["note"])
        self.assert_refuses("row 2 is cut short", "y,a,b\n0,1,2\n1,3", missing=0)
        quoted = 'x,note,y\n1,"two\nlines, and a comma",0\n2,b,1\n'
        self.assertEqual(len(self.load(quoted, drop=["note"]).train_labels), 2)

    def test_the_adult_files_as_they_are_published(self):
        self.write("data/adult.data", "39, Private, <=50K\n50, Self-emp, >50K\n")
        self.write(
            "data/adult.test", "|1x3 Cross validator\n25, Private, >50K.\n28, Private, <=50K.\n"
        )
        self.assertRaisesRegex(InputError, "table.columns", self.read)
        arrays = self.read(columns=["age", "job", "y"], categorical=["job"])
        self.assertEqual(list(arrays.names.classes), ["<=50K", ">50K"])
        self.assertEqual(
            (arrays.train_labels.tolist(), arrays.test_labels.tolist()), ([0, 1], [1, 0])
        )
        self.assertEqual(arrays.test_images.tolist(), [[25, 1, 0], [28, 1, 0]])

    def test_a_repeated_column_that_is_dropped_and_an_infinity(self):
        arrays = self.load("id,x,id,y\n1,Infinity,1,0\n2,3,2,1\n", drop=["id"], missing=-1)
        self.assertEqual(arrays.train_images.tolist(), [[-1], [3]])

    @unittest.skipUnless(importlib.util.find_spec("pyarrow"), "PyArrow is not installed")
    def test_a_parquet_column_saved_as_the_index(self):
        Path("data").mkdir()
        frame = pd.DataFrame({"x": [5, 9], "z": [1, 2], "y": [0, 1]}).set_index("x")
        for name in ("train", "test"):
            frame.to_parquet(f"data/{name}.parquet")
        self.assertEqual(self.read().train_images.tolist(), [[5, 1], [9, 2]])

    def test_a_column_of_ids_is_named(self):
        text = "id,y\n" + "".join(f"u{row},{row % 2}\n" for row in range(50_000))
        self.assert_refuses("column 'id' has 50,000 values.*table.drop", text, categorical=["id"])

    def test_a_cached_array_that_is_damaged_at_the_same_length_is_rebuilt(self):
        self.load(ROWS)
        file = (
            datasets.load("auto", "data", table=TableSettings(label="y")).folder
            / "train_images.npy"
        )
        file.write_bytes(file.read_bytes()[:-4] + bytes(4))
        self.assertEqual(self.read().train_images.tolist(), [[1], [2]])


class InARun(Case):
    def setUp(self):
        super().setUp()
        self.project()

    def assert_reads_as_the_file(self, function):
        found, expected = (self.train(rounds=1, data=data) for data in (function, "data.npz"))
        np.testing.assert_array_equal(final_weights(found), final_weights(expected))

    def test_a_class_that_only_the_test_data_has_is_named(self):
        self.project(classes=3)
        arrays = dict(np.load("data.npz"))
        arrays["y_test"][0] = 3
        np.savez("data.npz", **arrays)
        self.assertRegex(self.command("check", "--solver", ".")[2], "warning: .*class.* 3")

    def test_splits_that_overlap_from_an_unseeded_generator_are_refused(self):
        def data(split):
            rows = np.random.default_rng().permutation(256)
            rows = rows[:200] if split == "train" else rows[200:]
            return ARRAYS["x_train"][rows], ARRAYS["y_train"][rows]

        with self.assertRaisesRegex(fedcaffe.InputError, "splits overlap.*fixed seed"):
            self.train(data=data)

    def test_items_as_dicts(self):
        def data(split):
            pairs = zip(ARRAYS[f"x_{split}"], ARRAYS[f"y_{split}"])
            return [{"label": label, "img": image} for image, label in pairs]

        self.assert_reads_as_the_file(data)

    @unittest.skipUnless(ENGINE == "torch", "needs PyTorch")
    def test_a_data_loader_gives_each_item_once(self):
        from torch.utils.data import DataLoader

        def data(split):
            items = list(zip(ARRAYS[f"x_{split}"], ARRAYS[f"y_{split}"]))
            return DataLoader(items, batch_size=7, shuffle=True, drop_last=True)

        self.assert_reads_as_the_file(data)

    def test_bytes_that_are_no_images_are_not_divided_by_255(self):
        with self.assertRaisesRegex(fedcaffe.InputError, "uint8"):
            self.train(data=lambda split: (np.uint8(np.eye(64)), np.arange(64) % 4))

    def test_evaluate_says_that_the_data_has_changed(self):
        run = self.train(rounds=1)
        np.savez("data.npz", **{**ARRAYS, "y_test": ARRAYS["y_test"][::-1]})
        self.assertIn("The data differs", self.command("evaluate", run.path, "--workers", 1)[2])
