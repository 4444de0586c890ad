"""EMNIST, FEMNIST, SVHN, GTSRB and MedMNIST, from small files in their published formats."""

import dataclasses
import hashlib
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image
from scipy.io import savemat

from layers.data import datasets
from layers.data.datasets import idx
from layers.data.datasets.known import KNOWN
from tests.layers.test_datasets import DataCase, idx_bytes
from tests.support import tiny_arrays


def write_emnist(folder, split, arrays):
    Path(folder).mkdir(parents=True)
    for name, values in zip(idx.FILES, arrays.values()):
        stored = values[:, 0].swapaxes(1, 2) if values.ndim == 4 else values + (split == "letters")
        Path(folder, f"emnist-{split}-{name.replace('t10k', 'test')}").write_bytes(
            idx_bytes(stored)
        )


def write_svhn(folder, arrays):
    Path(folder).mkdir()
    for split in ("train", "test"):
        labels = np.where(arrays[f"y_{split}"] == 0, 10, arrays[f"y_{split}"])[:, None]
        images = arrays[f"x_{split}"].transpose(2, 3, 1, 0)
        savemat(f"{folder}/{split}_32x32.mat", {"X": images, "y": labels})


def signs():
    """One image of each class, in the order of classes."""
    return {
        **tiny_arrays(4, 4, side=32, channels=3),
        "y_train": np.arange(4),
        "y_test": np.arange(4),
    }


def write_gtsrb(arrays, train, test, listing, is_kaggle=False):
    def save(image, path):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0)).save(path)

    end, digits = (".png", 1) if is_kaggle else (".ppm", 5)
    lines = ["Width,ClassId,Path" if is_kaggle else "Filename;Width;ClassId"]
    for label, (trained, tested) in enumerate(zip(arrays["x_train"], arrays["x_test"])):
        save(trained, f"{train}/{label:0{digits}}/00000_00000{end}")
        Path(f"{train}/{label:0{digits}}/GT.csv").write_text("Filename")
        name = f"{3 - label:05}{end}"
        save(tested, f"{test}/{name}")
        lines.append(f"32,{label},Test/{name}" if is_kaggle else f"{name};32;{label}")
    Path(listing).parent.mkdir(parents=True, exist_ok=True)
    Path(listing).write_text("\n".join(lines))


class Readers(DataCase):
    def test_emnist_is_upright_and_its_letters_start_at_0(self):
        arrays = tiny_arrays(6, 3)
        for split, folder in (("balanced", "a/gzip"), ("letters", "b/EMNIST/raw")):
            write_emnist(folder, split, arrays)
            self.assert_holds(datasets.load(f"emnist_{split}", folder[0]), arrays)
        self.assert_refuses("emnist_digits is not there", "emnist_digits", "a")

    def test_svhn_calls_its_ten_a_zero(self):
        arrays = tiny_arrays(12, 5, channels=3)
        write_svhn("SVHN", arrays)
        self.assert_holds(datasets.load("svhn", "."), arrays)
        for length in (0, 100, 300):
            write_svhn(f"cut{length}", arrays)
            file = Path(f"cut{length}/test_32x32.mat")
            file.write_bytes(file.read_bytes()[:length])
            self.assert_refuses("test_32x32.mat: cut off", "svhn", f"cut{length}")

    def test_gtsrb_in_each_layout(self):
        arrays = signs()
        test = "GTSRB/Final_Test/Images"
        write_gtsrb(arrays, "a/GTSRB/Final_Training/Images", f"a/{test}", "a/GT-final_test.csv")
        write_gtsrb(
            arrays, "b/gtsrb/GTSRB/Training", f"b/gtsrb/{test}", "b/gtsrb/GT-final_test.csv"
        )
        write_gtsrb(arrays, "c/Train", "c/Test", "c/Test.csv", is_kaggle=True)
        for folder in "abc":
            self.assert_holds(datasets.load("gtsrb", folder), arrays)
        self.assertEqual(datasets.load("gtsrb", "a", (8, 9)).arrays.test_images.shape, (4, 3, 8, 9))
        Path("c/Test/00001.png").unlink()
        self.assert_refuses("Test.csv: line 4 lacks", "gtsrb", "c")

    def test_gtsrbs_three_archives_keep_apart(self):
        arrays, checksums = signs(), {}
        write_gtsrb(
            arrays,
            "0/GTSRB/Final_Training/Images",
            "1/GTSRB/Final_Test/Images",
            "2/GT-final_test.csv",
        )
        for number, name in enumerate(KNOWN["gtsrb"].downloads):
            archive = shutil.make_archive(f"zips/{name[:-4]}", "zip", str(number))
            checksums[name] = hashlib.md5(Path(archive).read_bytes()).hexdigest()
        known = dataclasses.replace(KNOWN["gtsrb"], addresses=("nowhere",), downloads=checksums)
        with mock.patch.dict(KNOWN, gtsrb=known):
            self.assert_holds(datasets.load("gtsrb", "zips"), arrays)

    def test_femnist_has_bright_ink_and_its_writers(self):
        arrays = tiny_arrays(6, 2, side=28)
        shares = {"train": {"f10": slice(0, 4), "f9": slice(4, 6)}, "test": {"f9": slice(0, 2)}}
        for split, writers in shares.items():
            paper = (255 - arrays[f"x_{split}"].reshape(-1, 784)) / 255
            for number, (name, rows) in enumerate(writers.items()):
                own = {"x": paper[rows].tolist(), "y": arrays[f"y_{split}"][rows].tolist()}
                content = json.dumps({"users": [name], "user_data": {name: own}})
                self.write(f"leaf/data/femnist/data/{split}/all_data_{number}.json", content)
        dataset = datasets.load("femnist", "leaf")
        self.assert_holds(dataset, arrays)
        self.assertEqual(dataset.arrays.names.owners, ["f9", "f10"])
        self.assertEqual(dataset.arrays.owners.tolist(), [1, 1, 1, 1, 0, 0])
        self.write("leaf/data/femnist/data/test/all_data_0.json", content[:99])
        self.assert_refuses("all_data_0.json: cut off", "femnist", "leaf")
        self.assert_refuses("cannot be downloaded.*LEAF's preprocess", "femnist")

    def test_medmnist(self):
        arrays = tiny_arrays(6, 2, channels=3)
        stored = {}
        for split, source in (("train", "train"), ("val", "test"), ("test", "test")):
            stored[f"{split}_images"] = arrays[f"x_{source}"].transpose(0, 2, 3, 1)
            stored[f"{split}_labels"] = arrays[f"y_{source}"].astype(np.uint8)[:, None]
        np.savez_compressed("pathmnist.npz", **stored)
        self.assert_holds(datasets.load("auto", "pathmnist.npz"), arrays)
        np.savez("chestmnist.npz", **{**stored, "train_labels": np.zeros((6, 14), np.uint8)})
        self.assert_refuses("one number an image", "auto", "chestmnist.npz")
