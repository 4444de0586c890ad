"""CSV and Parquet tables."""

import gzip
import importlib.util
import unittest
from pathlib import Path

import numpy as np
import pandas as pd

from layers import InputError
from layers.data import datasets
from layers.data.datasets.table_settings import TableSettings
from tests.support import Case

TEXT = """\
age,income,city,colour,outcome
31,1.5,NA,red,good
45,-0.25,Oslo,blue,bad
27,1e3,Oslo,red,good
"""
SETTINGS = {"label": "outcome", "owner": "city", "categorical": ["colour"]}
ROWS = [[31, 1.5, 0, 1], [45, -0.25, 1, 0], [27, 1000, 0, 1]]


class Tables(Case):
    def load(self, content=TEXT, name="train.csv", **settings):
        """With the same file for both splits."""
        folder = Path(str(len(list(Path().iterdir()))))
        folder.mkdir()
        for file in (name, name.replace("train", "test")):
            (folder / file).write_bytes(content.encode() if isinstance(content, str) else content)
        return datasets.load("auto", str(folder), table=TableSettings(**{**SETTINGS, **settings}))

    def assert_refuses(self, pattern, *arguments, **settings):
        self.assertRaisesRegex(InputError, pattern, self.load, *arguments, **settings)

    def test_features_labels_and_owners(self):
        arrays = self.load().arrays
        self.assertEqual((arrays.train_images.tolist(), arrays.train_images.dtype), (ROWS, "f4"))
        self.assertEqual(
            (arrays.test_labels.tolist(), arrays.owners.tolist()), ([1, 0, 1], [0, 1, 1])
        )
        columns = ["age", "income", "colour=blue", "colour=red"]
        self.assertEqual(list(arrays.names), [columns, ["NA", "Oslo"], ["bad", "good"]])

    def test_files_as_users_save_them(self):
        clean = self.load().checksum
        for name, content in {
            "byte-order mark and CRLF": "\ufeff" + TEXT.replace("\n", "\r\n"),
            "CR": TEXT.replace("\n", "\r"),
            "semicolons": TEXT.replace(",", ";"),
            "decimal commas": TEXT.replace(",", ";").replace(".", ","),
            "Excel's hint": "sep=;\n" + TEXT.replace(",", ";"),
            "tabs": TEXT.replace(",", "\t"),
            "a title": 'Loans, "2018\n\n' + TEXT,
            "empty rows and columns": TEXT.replace("\n", ",,\n\n,,,,,,\n"),
            "spaces": TEXT.replace(",", " , "),
            "quotes": TEXT.replace("Oslo", '"Oslo"').replace("age", '"age"').replace("31", '"31"'),
        }.items():
            with self.subTest(name):
                self.assertEqual(self.load(content).checksum, clean)
        self.assertEqual(self.load(gzip.compress(TEXT.encode()), "train.CSV.gz").checksum, clean)

    @unittest.skipUnless(importlib.util.find_spec("pyarrow"), "PyArrow is not installed")
    def test_parquet(self):
        frame = pd.read_csv(self.write("plain.csv", TEXT), keep_default_na=False)
        content = frame.astype({"colour": "category", "age": "Int32"}).to_parquet()
        self.assertEqual(self.load(content, "train.parquet").checksum, self.load().checksum)
        self.assert_refuses("not a readable table", content[:-20], "train.parquet")
        dated = frame.assign(age=pd.Timestamp("2020-01-02")).to_parquet()
        self.assert_refuses("'2020-01-02.* in column 'age'; that is no number", dated, "train.pq")

    def test_one_file_is_split_the_same_every_time(self):
        self.write("d.csv", "x,y\n" + "".join(f"{row},{row % 3}\n" for row in range(100)))
        for share, count in ((None, 20), (0.07, 7)):
            arrays = datasets.load(
                "auto", "d.csv", table=TableSettings(label="y", test_share=share)
            ).arrays
            rows = np.concatenate([arrays.train_images, arrays.test_images])[:, 0]
            self.assertEqual((sorted(rows), len(arrays.test_labels)), (list(range(100)), count))
            np.testing.assert_array_equal(arrays.test_labels, arrays.test_images[:, 0] % 3)
            self.assertLess(arrays.test_images.min(), 50)

    def test_an_accent_is_one_letter_however_it_is_stored_and_like_names_are_found(self):
        content = TEXT.replace("1.5,NA,red", "1.5,oslo.,r\u00e9d").replace(",red", ",re\u0301d")
        arrays = self.load(content).arrays
        self.assertEqual(arrays.train_images.tolist(), ROWS)
        self.assertEqual(list(arrays.names.look_alikes()), [("Oslo", "oslo.")])

    def test_gaps_are_filled_only_when_asked(self):
        for gap in ("", "NaN", "?"):
            content = TEXT.replace("45", gap)
            self.assert_refuses("row 2 has a gap in column 'age'; table.missing", content)
            self.assertEqual(self.load(content, missing=-1).arrays.train_images[1, 0], -1)

    def test_refusals(self):
        numbers = TEXT.replace("good", "1")
        for pattern, content in {
            "train.csv: row 2 has 'forty' in column 'age'; that is no number": TEXT.replace(
                "45", "forty"
            ),
            "row 3 has 'inf' in column 'income'; table.missing": TEXT.replace("1e3", "inf"),
            "row 3 has '1e.50' in column 'income'; that is too large": TEXT.replace("1e3", "1e50"),
            "row 2 has '0.5' in column 'outcome'; labels must be whole": numbers.replace(
                "bad", "0.5"
            ),
            "row 2 has 'bad' in column 'outcome'; labels must be whole": numbers,
            "row 2 has a gap in column 'outcome'": TEXT.replace("bad", ""),
            "row 1 has a gap in column 'city'": TEXT.replace("NA", ""),
            "label column 'outcome'; did you mean 'outcomes'": TEXT.replace("outcome", "outcomes"),
            "no column 'colour'; did you mean 'color'": TEXT.replace("colour", "color"),
            "two columns named 'age'": TEXT.replace("income", "age"),
            "a column has no name": TEXT.replace("age", ""),
            "not a readable table": TEXT.replace("bad", "bad,7"),
            "not UTF-8": TEXT.replace("Oslo", "Troms\xf8").encode("latin-1"),
            "has no rows": TEXT.splitlines()[0],
        }.items():
            with self.subTest(pattern):
                self.assert_refuses(pattern, content)
        damaged = gzip.compress(TEXT.encode())[:10] + bytes([255] * 30)
        self.assert_refuses("not a readable table", damaged, "train.csv.gz")
        self.assert_refuses("test_share has no use", test_share=0.5)
