"""Folders of images, as people download and keep them."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from layers import InputError
from layers.data import datasets
from layers.poisoning.triggers import Blend, Patch
from tests.layers.test_datasets import DataCase


def write_classes(folder, names, count=5, suffix=".png"):
    """The images of the nth class have the shade n."""
    for shade, name in enumerate(names):
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            Image.new("L", (4, 4), shade).save(Path(folder, name, f"{index}{suffix}"), "PNG")


class Layouts(DataCase):
    def labels_by_shade(self, root, split="train"):
        images, labels = datasets.load("auto", root).split(split)
        return dict(zip(images[:, 0, 0, 0].tolist(), labels.tolist()))

    def test_splits_are_never_classes(self):
        layouts = [
            ("seg_train", "seg_test"),
            ("seg_train/seg_train", "seg_test/seg_test"),
            ("Final_Training/Images", "Final_Test/Images"),
            ("archive/TrainSet", "archive/validation-images"),
            ("trainset", "eval"),
        ]
        for root, (train, test) in enumerate(layouts):
            write_classes(f"{root}/{train}", "abc")
            write_classes(f"{root}/{test}", "abc", count=2)
            arrays = datasets.load("auto", str(root)).arrays
            self.assertEqual((len(arrays.train_labels), len(arrays.test_labels)), (15, 6))
            self.assertEqual(self.labels_by_shade(str(root), "test"), {0: 0, 1: 1, 2: 2})
        write_classes("alone/Final_Training/Images", "abc")
        self.assertEqual(self.labels_by_shade("alone"), {0: 0, 1: 1, 2: 2})
        write_classes("unlabelled/train", "abc")
        write_classes("unlabelled", ["test1"])
        self.assertEqual(self.labels_by_shade("unlabelled"), {0: 0, 1: 1, 2: 2})

    def test_a_class_may_be_named_like_a_split(self):
        for root, names in enumerate(
            [["bus", "train"], ["car", "freight_train", "test_tube"], ["boots", "training_shoes/a"]]
        ):
            write_classes(str(root), names)
            self.assertEqual(self.labels_by_shade(str(root)), {n: n for n in range(len(names))})

    def test_the_top_folders_are_the_classes_where_the_setting_says_so(self):
        write_classes("pets", ["cat/day", "cat/night", "dog/day", "dog/night"])
        self.assert_refuses("top_folders_are_classes: true", "auto", "pets")
        images, labels = datasets.load("auto", "pets", top_folders_are_classes=True).split("train")
        self.assertEqual(dict(zip(images[:, 0, 0, 0], labels)), {0: 0, 1: 0, 2: 1, 3: 1})
        write_classes("split", ["train/a", "train/b", "test/a", "test/b"])
        with self.assertRaisesRegex(InputError, "are splits, and no classes"):
            datasets.load("auto", "split", top_folders_are_classes=True)

    def test_an_unclear_layout_is_refused(self):
        for split in ("one", "two"):
            write_classes(f"unnamed/{split}", "ab")
        self.assert_refuses("unclear which are the classes", "auto", "unnamed")
        for name in "ab":
            write_classes(f"inverted/{name}", ["train", "test"])
        self.assert_refuses("unclear which are the classes", "auto", "inverted")
        write_classes("wrapped", ["set/train/a", "set/train/b", "set/test/a", "preview"])
        self.assert_refuses("unclear which are the classes", "auto", "wrapped")
        for root, names in enumerate([["train", "test"], ["trainA", "trainB", "testA", "testB"]]):
            write_classes(str(root), names)
            self.assert_refuses("has no class folders", "auto", str(root))
        write_classes("signs/Final_Training/Images", "ab")
        write_classes("signs/Final_Test", ["Images"])
        self.assert_refuses("Final_Test: has none of the class folders", "auto", "signs")

    def test_numbers_in_names_count_as_numbers(self):
        for root, names in enumerate(
            [range(12), range(1, 13), [f"class{n}" for n in range(12)], [0, 90, 180, 270]]
        ):
            write_classes(str(root), list(map(str, names)))
            self.assertEqual(self.labels_by_shade(str(root)), {n: n for n in range(len(names))})
        write_classes("gap", ["0", "1", "3"])
        self.assertEqual(self.labels_by_shade("gap"), {0: 0, 1: 1, 2: 3})

    def test_an_empty_class_keeps_its_place_and_a_folder_of_notes_takes_none(self):
        write_classes("d", "ac")
        self.write("d/about/notes.txt", "")
        self.assertEqual(self.labels_by_shade("d"), {0: 0, 1: 1})
        self.write("d/b/Thumbs.db", "")
        self.assertEqual(self.labels_by_shade("d"), {0: 0, 1: 2})

    def test_no_image_is_skipped(self):
        for suffix in (".jfif", ".JPE", "", ".jpg?size=large", ".jfif.bak"):
            write_classes("d", "ab", suffix=suffix)
        self.assertEqual(len(datasets.load("auto", "d").arrays.train_labels), 32)
        self.write("d/a/phone.heic", "not for Pillow")
        self.assert_refuses("phone.heic: not a readable image", "auto", "d")

    def test_links_are_followed_unless_they_loop_or_are_broken(self):
        write_classes("kept", "ab")
        os.mkdir("d")
        for name in "ab":
            os.symlink(f"../kept/{name}", f"d/{name}")
        self.assertEqual(self.labels_by_shade("d"), {0: 0, 1: 1})
        for target in (".", "..", "../../d", "link", "nowhere"):
            os.symlink(target, "kept/a/link")
            self.assert_refuses("link: is a link that", "auto", "d")
            os.remove("kept/a/link")


class Pixels(DataCase):
    def test_an_image_that_would_be_read_as_black_is_refused(self):
        write_classes("d", "ab")
        drawn_in_alpha = np.zeros((4, 4, 4), np.uint8)
        drawn_in_alpha[0, :, 3] = 255
        for name, pixels, cause in (
            ("x.tif", np.full((4, 4), 0.5, np.float32), "no fixed white"),
            ("x.tif", np.full((4, 4), 200, np.int32), "no fixed white"),
            ("x.png", np.full((4, 4), 200, np.uint16), "no value over 255"),
            ("x.png", drawn_in_alpha, "transparency alone"),
        ):
            Image.fromarray(pixels).save(f"d/a/{name}")
            self.assert_refuses(f"{name}: .*{cause}", "auto", "d")
            os.remove(f"d/a/{name}")
        Image.fromarray(np.full((4, 4), 0x8000, np.uint16)).save("d/a/x.png")
        self.assertEqual(datasets.load("auto", "d").arrays.train_images.max(), 128)

    def test_a_triggers_transparency_is_its_opacity(self):
        pixels = np.array([[[0, 0, 0, 0], [255] * 4], [[255, 255, 255, 51], [0, 0, 0, 255]]], "u1")
        Image.fromarray(pixels).save("logo.png")
        grey = np.full((1, 3, 2, 2), 0.5, np.float32)
        drawn = Patch(image="logo.png", size=(2, 2)).draw(grey, -1)
        self.assert_close(drawn[0, 0], [[0.5, 1], [0.6, 0]])
        blended = Blend(image="logo.png", opacity=0.5).draw(grey[:, :1], -1)
        self.assert_close(blended[0, 0], [[0.5, 0.75], [0.55, 0.25]])
        Image.fromarray(np.ones((2, 2), np.float32)).save("logo.tif")
        with self.assertRaisesRegex(InputError, "no fixed white"):
            Patch(image="logo.tif", size=(2, 2)).draw(grey, -1)
