import gzip
import os
import pickle
import struct
from pathlib import Path
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from layers import InputError
from layers.data import datasets
from layers.data.datasets import cifar, idx, npz
from tests.support import ROOT, Case, tiny_arrays


def idx_bytes(array):
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def write_idx(folder, arrays, suffix=""):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, array in zip(idx.FILES, arrays.values()):
        content = idx_bytes(array[:, 0] if array.ndim == 4 else array)
        Path(folder, name + suffix).write_bytes(gzip.compress(content) if suffix else content)


def write_cifar(folder, arrays, classes=10, binary=True):
    Path(folder).mkdir(parents=True, exist_ok=True)
    names = (
        [f"data_batch_{n}" for n in range(1, 6)] + ["test_batch"]
        if classes == 10
        else ["train", "test"]
    )
    pieces = [
        np.split(arrays[f"{kind}_train"], len(names) - 1) + [arrays[f"{kind}_test"]]
        for kind in "xy"
    ]
    for name, images, labels in zip(names, *pieces):
        flat = images.reshape(len(images), -1)
        if binary:
            columns = [labels * 0, labels][classes == 10 :]
            Path(folder, f"{name}.bin").write_bytes(
                np.column_stack([*columns, flat]).astype("u1").tobytes()
            )
        else:
            batch = {b"data": flat, b"labels" if classes == 10 else b"fine_labels": labels.tolist()}
            Path(folder, name).write_bytes(pickle.dumps(batch, protocol=2))


class DataCase(Case):
    def assert_holds(self, dataset, arrays):
        for found, expected in zip(dataset.arrays, arrays.values()):
            np.testing.assert_array_equal(found, expected)
        self.assertEqual(dataset.arrays.train_images.dtype, np.uint8)

    def assert_refuses(self, pattern, *arguments):
        with self.assertRaisesRegex(InputError, pattern):
            datasets.load(*arguments)


class Idx(DataCase):
    def test_every_usual_layout(self):
        arrays = tiny_arrays(10, 4)
        layouts = [
            ("mnist", "a", ""),
            ("mnist", "b/MNIST/raw", ".gz"),
            ("fashion_mnist", "c/FashionMNIST/raw", ""),
        ]
        for name, folder, suffix in layouts:
            write_idx(folder, arrays, suffix)
            self.assert_holds(datasets.load(name, folder[0]), arrays)
        self.assert_refuses("mnist is not there. Put train-images-idx3-ubyte.gz, ", "mnist", "c")

    def test_mnist_is_not_taken_for_fashion_mnist(self):
        write_idx("d", datasets.load("mnist_sample").arrays._asdict())
        self.assertEqual(len(datasets.load("mnist", "d").arrays.test_labels), 2000)
        self.assert_refuses("by its checksum, .* is mnist, not fashion_mnist", "fashion_mnist", "d")

    def test_truncated_and_swapped_files(self):
        def swap(one, other):
            for source, target in ((one, "spare"), (other, one), ("spare", other)):
                os.rename(f"d/{source}", f"d/{target}")

        damages = [
            (
                "t10k-images-idx3-ubyte.gz: truncated",
                lambda: os.truncate(f"d/{idx.FILES[2]}.gz", 40),
            ),
            ("not an IDX file of images", lambda: swap(f"{idx.FILES[0]}.gz", f"{idx.FILES[1]}.gz")),
            (
                "10 training images but 4 labels",
                lambda: swap(f"{idx.FILES[1]}.gz", f"{idx.FILES[3]}.gz"),
            ),
        ]
        for message, damage in damages:
            write_idx("d", tiny_arrays(10, 4), ".gz")
            damage()
            self.assert_refuses(message, "mnist", "d")

    @given(st.tuples(*[st.integers(1, 5)] * 3), st.data())
    def test_a_file_reads_whole_or_is_refused(self, shape, data):
        array = np.random.RandomState(0).randint(0, 256, shape)
        content, path = idx_bytes(array), Path("file")
        path.write_bytes(content)
        np.testing.assert_array_equal(idx.read_idx(path, 3), array)
        path.write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
        self.assertRaises(InputError, idx.read_idx, path, 3)


class Cifar(DataCase):
    def test_both_versions_of_both_sets(self):
        arrays = tiny_arrays(10, 2, side=32, channels=3)
        layouts = [
            (10, "10-batches-bin"),
            (10, "10-batches-py"),
            (100, "100-binary"),
            (100, "100-python"),
        ]
        for classes, name in layouts:
            write_cifar(f"{name}/cifar-{name}", arrays, classes, binary="bin" in name)
            self.assert_holds(datasets.load(f"cifar{classes}", name), arrays)

    def test_a_python_2_pickle_like_the_published_ones(self):
        pixels = bytes(range(256)) * 12
        array = (
            b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x01M\x00\x0c\x86"
            b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
            b"\x89T\x00\x0c\x00\x00" + pixels + b"tb"
        )
        for name in ("train", "test"):
            Path(name).write_bytes(b"\x80\x02}(U\x04data" + array + b"U\x0bfine_labels]K\x2aau.")
        images, labels = datasets.load("cifar100", ".").split("test")
        self.assertEqual((images.tobytes(), labels.tolist()), (pixels, [42]))

    def test_a_pickle_is_never_run(self):
        for name in ("train", "test"):
            Path(name).write_bytes(b"cos\nmkdir\n(S'made'\ntR.")
        self.assert_refuses("os.mkdir, and only arrays are loaded", "cifar100", ".")
        self.assertFalse(Path("made").exists())

    def test_truncated_batches(self):
        for length in (3073, 4000):
            write_cifar(".", tiny_arrays(10, 2, side=32, channels=3))
            os.truncate("data_batch_3.bin", length)
            self.assert_refuses("data_batch_3.bin: truncated", "cifar10", ".")

    @given(st.binary(max_size=60))
    def test_garbage_is_refused(self, content):
        for name in ("train", "test"):
            Path(name).write_bytes(content)
        self.assertRaises(InputError, cifar.find(100, Path()).decode, None)


class Folders(DataCase):
    def image(self, name, shade, mode="RGB", size=(4, 4)):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", size, shade).convert(mode).save(name)

    def test_tiny_imagenets_val_flat_or_in_class_folders(self):
        names = ["n2", "n1", "n2"]
        for root in ("flat", "sorted"):
            for name in ("n1", "n2"):
                self.image(f"{root}/tiny-imagenet-200/train/{name}/images/{name}_0.JPEG", 9, "L")
            self.image(f"{root}/tiny-imagenet-200/test/images/test_0.JPEG", 0)
            for index, name in enumerate(names):
                folder = "images" if root == "flat" else name
                self.image(
                    f"{root}/tiny-imagenet-200/val/{folder}/val_{index}.JPEG", 80 * index, "L"
                )
        lines = [f"val_{index}.JPEG\t{name}\t0\t0\t9\t9\r\n" for index, name in enumerate(names)]
        self.write("flat/tiny-imagenet-200/val/val_annotations.txt", "\ufeff" + "".join(lines))
        flat, moved = (datasets.load("tiny_imagenet", root) for root in ("flat", "sorted"))
        self.assertEqual(flat.checksum, moved.checksum)
        images, labels = flat.split("test")
        self.assertEqual(images.shape, (3, 3, 4, 4))
        self.assertEqual((images[:, 2, 0, 0].tolist(), labels.tolist()), ([80, 0, 160], [0, 1, 1]))

    def test_clutter_and_upper_case_change_nothing(self):
        for root, suffix in (("clean", "png"), ("my données", "PNG")):
            for index in range(10):
                self.image(f"{root}/{'ab'[index % 2]}/{index}.{suffix}", index)
        for name in (".DS_Store", "a/.DS_Store", "a/._0.PNG", "a/Thumbs.db", "__MACOSX/a/0.png"):
            self.write(f"my données/{name}", "clutter")
        clean = datasets.load("auto", "clean")
        self.assertEqual(clean.checksum, datasets.load("auto", "my données").checksum)
        self.assertEqual(clean.arrays.test_images[:, 0, 0, 0].tolist(), [8, 9])

    def test_other_sizes_need_resize_and_damage_is_named(self):
        for index in range(10):
            self.image(f"d/{index % 2}/{index}.png", 7, size=(4, 4 + index // 9))
        self.assert_refuses(r"9.png: is \(5, 4\).*resize", "auto", "d")
        self.assertEqual(datasets.load("auto", "d", (2, 3)).arrays.train_images.shape, (8, 3, 2, 3))
        os.truncate("d/0/4.png", 20)
        self.assert_refuses("4.png: not a readable image", "auto", "d")


class Npz(DataCase):
    def test_channels_first_last_or_absent(self):
        for index, (channels, lay_out) in enumerate(
            [(3, lambda x: x), (3, lambda x: x.transpose(0, 2, 3, 1)), (1, lambda x: x[:, 0])]
        ):
            arrays = tiny_arrays(6, 2, channels=channels)
            np.savez(
                f"{index}.npz",
                **{k: lay_out(v) if v.ndim > 1 else v[:, None] for k, v in arrays.items()},
            )
            self.assert_holds(datasets.load("auto", f"{index}.npz"), arrays)

    def test_refusals(self):
        changes = {
            "must be uint8 pixels, floats or lists": {"x_train": np.zeros((6, 8, 8), int)},
            "uint8 pixels, and the other floats": {"x_train": np.zeros((6, 1, 8, 8))},
            "input 0 has a value that is not finite": {"x_test": np.full((2, 1, 8, 8), np.nan)},
            "6 training inputs but 2 owners": {"owner_train": np.arange(2)},
            "holds object": {"y_test": np.array([{}, {}])},
            "whole numbers from 0": {"y_test": np.array([-1, 0])},
        }
        for index, (message, change) in enumerate(changes.items()):
            np.savez(f"{index}.npz", **{**tiny_arrays(6, 2), **change})
            self.assert_refuses(message, "auto", f"{index}.npz")

    @given(st.data())
    def test_a_damaged_file_reads_the_same_or_is_refused(self, data):
        arrays = tiny_arrays(4, 2)
        np.savez_compressed("d.npz", **arrays)
        content = bytearray(Path("d.npz").read_bytes())
        content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
        Path("d.npz").write_bytes(content)
        try:
            decoded = npz.find_file(Path("d.npz")).decode(None)
        except InputError:
            return
        self.assert_holds(mock.Mock(arrays=decoded), arrays)

    def test_it_is_decoded_once_and_mapped(self):
        np.savez("d.npz", **tiny_arrays(6, 2))
        first = datasets.load("auto", "d.npz")
        with mock.patch.object(npz, "_decode", side_effect=AssertionError):
            self.assertIsInstance(
                datasets.load("auto", "d.npz").arrays.train_images.base, np.memmap
            )
        np.savez("d.npz", **tiny_arrays(7, 2))
        self.assertNotEqual(datasets.load("auto", "d.npz").checksum, first.checksum)

    def test_a_cut_off_decoded_copy_is_made_again(self):
        arrays = tiny_arrays(6, 2)
        np.savez("d.npz", **arrays)
        for name, length in (
            ("train_images.npy", 200),
            ("test_labels.npy", 0),
            ("decoded.sha256", 9),
        ):
            before = datasets.load("auto", "d.npz")
            os.truncate(before.folder / name, length)
            self.assert_holds(datasets.load("auto", "d.npz"), arrays)
            self.assertEqual(datasets.load("auto", "d.npz").checksum, before.checksum)

    def test_another_kind_of_file_is_named_for_what_it_is(self):
        for name, kind in {
            "d.csv": "a table",
            "d.mat": "a MATLAB file",
            "d.TAR.GZ": "an archive, so unpack it",
            "d.parquet": "a Parquet table",
            "d.xyz": "no .npz file",
        }.items():
            self.write(f"{name}-folder/{name}", "1,2,3")
            self.assert_refuses(
                f"{name}: is {kind}.*reads a .npz", "mnist", f"{name}-folder/{name}"
            )
        self.assert_refuses("d.csv is a table", "auto", "d.csv-folder")

    def test_the_sample_is_small_and_starts_as_mnist_does(self):
        self.assertLess((ROOT / "layers/data/datasets/mnist_sample.npz").stat().st_size, 3e6)
        self.assertEqual(
            datasets.load("mnist_sample").arrays.train_labels[:5].tolist(), [5, 0, 4, 1, 9]
        )
