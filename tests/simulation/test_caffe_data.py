"""Nets with Caffe's own data layers."""

import io
import os
import unittest
from pathlib import Path

import h5py
import lmdb
import numpy as np
import pytest
from PIL import Image

import fedcaffe
from fedcaffe.nets.caffemodel import fill_blob
from fedcaffe.nets.schema import pb
from fedcaffe.simulation.rounds.network import EngineNetwork
from tests.support import BODY, ENGINE, LOSS, SOLVER, Case, caffe, each, final_weights, tiny_arrays

ARRAYS = tiny_arrays(side=11, channels=3)
EXPERIMENT = """\
rounds: 6
cohort: 4
attack: {attackers: 2, shots: multi, epochs: 3}
report: false
layers:
  own: {participants: 12, alpha: 2}
  poison: {target: 2, per_batch: 3, trigger: {size: [1, 2], gap: [1, 1]}}
"""
LMDB = 'data_param { source: "examples/SPLIT_lmdb" batch_size: 8 backend: LMDB }'
ODD = LMDB.replace("_lmdb", "_odd")
LISTED = (
    'image_data_param { source: "examples/SPLIT.txt" root_folder: "examples/" batch_size: 8 %s }'
)
HDF5 = 'hdf5_data_param { source: "examples/SPLIT_h5.txt" batch_size: 8 }'
SCALED = "transform_param { scale: 0.004 %s }"
MEAN_FILE = 'mean_file: "examples/mean.binaryproto"'


def encoded(pixels, kind="PNG", **options):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, kind, **options)
    return stream.getvalue()


def as_png(image):
    return encoded(image.transpose(1, 2, 0))


def odd_images():
    pixels, turned = np.random.RandomState(0).randint(0, 256, (8, 10, 4), np.uint8), Image.Exif()
    turned[274] = 6
    return {
        "16-bit PNG": encoded(pixels[..., 0].astype(np.uint16) * 251),
        "rotated JPEG": encoded(pixels[..., :3], "JPEG", exif=turned, subsampling=0),
        "RGBA": encoded(pixels),
        "grey": encoded(pixels[..., 0]),
    }


def write_sources():
    Path("examples/an image").mkdir(parents=True)
    for split in ("train", "test"):
        images, labels = ARRAYS[f"x_{split}"], ARRAYS[f"y_{split}"].tolist()
        shape = dict(zip(("channels", "height", "width"), images.shape[1:]))
        for name, content in {
            "lmdb": lambda x, shape=shape: {"data": x.tobytes(), **shape},
            "floats": lambda x, shape=shape: {"float_data": (x.ravel() - 0.5).tolist(), **shape},
            "encoded": lambda x: {"data": as_png(x), "encoded": True},
        }.items():
            with lmdb.open(f"examples/{split}_{name}") as database, database.begin(
                write=True
            ) as writing:
                for row, (image, label) in enumerate(zip(images, labels)):
                    writing.put(
                        b"%08d" % row, pb.Datum(label=label, **content(image)).SerializeToString()
                    )
        for row, image in enumerate(images):
            Path(f"examples/an image/{split}{row}.png").write_bytes(as_png(image))
        lines = (f"an image/{split}{row}.png {label}\n" for row, label in enumerate(labels))
        Path(f"examples/{split}.txt").write_text("".join(lines))
        for number, rows in enumerate((slice(5), slice(5, None))):
            with h5py.File(f"examples/{split}{number}.h5", "w") as stored:
                stored["data"], stored["label"] = images[rows] / 255, np.float32(labels[rows])
        Path(f"examples/{split}_h5.txt").write_text(f"examples/{split}0.h5\nexamples/{split}1.h5\n")
    mean = pb.BlobProto()
    fill_blob(mean, np.float32(ARRAYS["x_train"].mean(axis=0))[None])
    Path("examples/mean.binaryproto").write_bytes(mean.SerializeToString())


class OwnLayers(Case):
    SOLVER = "examples/solver.prototxt"

    def setUp(self):
        super().setUp()
        write_sources()
        self.write(self.SOLVER, SOLVER.replace("net.prototxt", "examples/net.prototxt"))
        self.write("examples/experiment.yaml", EXPERIMENT)

    def use(self, kind, sections):
        layers = [
            f'layer {{ name: "own" type: "{kind}" top: "data" top: "label" '
            f"include {{ phase: {split.upper()} }} {sections.replace('SPLIT', split)} }}\n"
            for split in ("train", "test")
        ]
        self.write("examples/net.prototxt", "".join(layers) + BODY + LOSS)

    def first_test_batch(self):
        simulation, engine = self.simulation(solver=self.SOLVER)
        images, labels = simulation.test_source.examples_of(np.arange(8))
        network = EngineNetwork(simulation, engine, 1)
        return network.forward(simulation.initial_weights(), images, ["data"])["data"], labels

    @pytest.mark.slow
    def test_each_kind_learns_the_task_and_the_backdoor(self):
        for kind, sections in [
            ("Data", LMDB + SCALED % MEAN_FILE),
            ("ImageData", LISTED % "" + SCALED % ""),
            ("HDF5Data", HDF5),
        ]:
            with self.subTest(kind):
                self.use(kind, sections)
                last = self.train(solver=self.SOLVER).metrics[-1]
                self.assertGreater(min(last["accuracy"], last["attack_success"]), 0.6)

    def test_the_transform_by_hand(self):
        self.use("Data", LMDB + SCALED % f"{MEAN_FILE} crop_size: 8")
        expected = (ARRAYS["x_test"][:8] - ARRAYS["x_train"].mean(axis=0))[..., 1:9, 1:9] * 0.004
        self.assert_close(self.first_test_batch()[0], expected)

    @unittest.skipUnless(ENGINE == "caffe", "the stand-in has no data layers")
    def test_the_net_sees_what_caffes_own_layer_gives_it(self):
        for kind, sections, levels in [
            ("Data", LMDB, 0),
            ("Data", LMDB + SCALED % f"{MEAN_FILE} crop_size: 8", 0),
            ("Data", LMDB.replace("_lmdb", "_floats") + SCALED % "mean_value: 100", 0),
            ("Data", LMDB.replace("_lmdb", "_encoded") + SCALED % "mean_value: [10, 50, 90]", 0),
            ("Data", LMDB.replace("_lmdb", "_encoded") + "transform_param { force_gray: true }", 1),
            ("ImageData", LISTED % "" + SCALED % "mean_value: [10, 50, 90] crop_size: 6", 0),
            ("ImageData", LISTED % "is_color: false", 1),
            ("ImageData", LISTED % "new_height: 7 new_width: 14", 1),
            ("HDF5Data", HDF5, 0),
        ]:
            with self.subTest(sections):
                self.use(kind, sections)
                found, labels = self.first_test_batch()
                net = caffe.Net("examples/net.prototxt", caffe.TEST)
                net.forward()
                np.testing.assert_array_equal(labels, net.blobs["label"].data)
                np.testing.assert_allclose(found, net.blobs["data"].data, 1e-5, levels + 1e-4)
                del net

    def test_training_crops_come_from_every_place_and_are_mirrored(self):
        self.use("Data", LMDB + "transform_param { crop_size: 9 mirror: true }")
        source, seen = self.simulation(solver=self.SOLVER)[0].source, set()
        for batch, _ in zip(source.batches(0), range(40)):
            for index, image in zip(batch.indices, source.examples(batch).images):
                seen |= {
                    (y, x, step)
                    for y, x, step in np.ndindex(3, 3, 2)
                    if np.allclose(
                        source.images[index, :, y : y + 9, x : x + 9],
                        255 * image[..., :: 1 - 2 * step],
                    )
                }
        self.assertEqual(len(seen), 18)

    def test_the_mean_file_is_subtracted_before_a_training_crop_or_mirror(self):
        self.use("Data", LMDB + SCALED % f"{MEAN_FILE} crop_size: 8 mirror: true")
        simulation, engine = self.simulation(solver=self.SOLVER)
        batch, network = next(simulation.source.batches(0)), EngineNetwork(simulation, engine, 1)
        images = simulation.source.examples(batch).images
        found = network.forward(simulation.initial_weights(), images, ["data"])["data"]
        centred = (ARRAYS["x_train"] - ARRAYS["x_train"].mean(axis=0))[batch.indices] * 0.004
        for image, whole in zip(found, centred):
            crops = np.array([whole[:, y : y + 8, x : x + 8] for y, x in np.ndindex(4, 4)])
            gaps = np.abs(np.concatenate([crops, crops[..., ::-1]]) - image)
            self.assertLess(gaps.max(axis=(1, 2, 3)).min(), 1e-5)

    def store_everywhere(self, content):
        """The same image file in each source of both splits."""
        for split in ("train", "test"):
            with lmdb.open(f"examples/{split}_odd") as database, database.begin(write=True) as to:
                for row in range(100):
                    datum = pb.Datum(label=row % 4, data=content, encoded=True)
                    to.put(b"%08d" % row, datum.SerializeToString())
            self.write(f"examples/{split}.txt", "".join(f"odd.img {n % 4}\n" for n in range(100)))
        Path("examples/odd.img").write_bytes(content)

    @each(
        [
            ("16-bit PNG", "Data", ODD + "transform_param { force_gray: true }"),
            ("rotated JPEG", "Data", ODD + "transform_param { force_color: true }"),
            ("rotated JPEG", "Data", ODD),
            ("rotated JPEG", "ImageData", LISTED % "is_color: false"),
            ("RGBA", "Data", ODD),
            ("RGBA", "ImageData", LISTED % ""),
            ("grey", "Data", ODD.replace("8", "8 force_encoded_color: true")),
        ]
    )
    @unittest.skipUnless(ENGINE == "caffe", "the stand-in has no data layers")
    def test_an_odd_image_has_caffes_values(self, name, kind, sections):
        self.store_everywhere(odd_images()[name])
        self.use(kind, sections)
        found = self.first_test_batch()[0]
        expected = caffe.Net("examples/net.prototxt", caffe.TEST)
        expected.forward()
        np.testing.assert_allclose(found, expected.blobs["data"].data, atol=1e-3)

    def test_sixteen_bits_that_caffe_would_misread_are_refused(self):
        self.store_everywhere(odd_images()["16-bit PNG"])
        self.use("Data", ODD)
        self.assert_refused(["check", "--solver", self.SOLVER], "over 8 bits", "force_gray")

    @pytest.mark.slow
    def test_from_another_folder_then_a_resume_and_a_repeat(self):
        self.use("Data", LMDB + SCALED % f"{MEAN_FILE} crop_size: 9 mirror: true")
        whole = self.train(solver=self.SOLVER, out=self.folder / "whole")
        os.chdir("examples/an image")
        self.train(solver="../solver.prototxt", rounds=2, out="run", workers=2)
        self.assert_same_run(fedcaffe.train(out="run", resume=True, rounds=6, workers=1), whole)
        self.assert_same_run(self.train(solver="run/solver.prototxt"), whole)

    def test_other_data_takes_the_sources_place(self):
        self.use("Data", LMDB + SCALED % "")
        expected = final_weights(self.train(solver=self.SOLVER))
        np.savez("same.npz", **ARRAYS)
        Path("examples/train_lmdb/data.mdb").unlink()
        np.testing.assert_array_equal(
            final_weights(self.train(solver=self.SOLVER, data="same.npz")), expected
        )
        self.assert_refused(["check", "--solver", self.SOLVER], "data.mdb: is not there")

    def test_a_v1_layer_keeps_its_transform_in_its_own_section(self):
        self.use("Data", LMDB + SCALED % "")
        expected = self.first_test_batch()[0]
        old = 'layers { name: "own" type: DATA top: "data" top: "label" data_param { source: "examples/test_lmdb" batch_size: 8 backend: LMDB scale: 0.004 } }'
        old += 'layers { name: "fc" type: INNER_PRODUCT bottom: "data" top: "fc" inner_product_param { num_output: 4 } }'
        self.write(
            "examples/net.prototxt",
            old + 'layers { name: "loss" type: SOFTMAX_LOSS bottom: "fc" bottom: "label" }',
        )
        np.testing.assert_array_equal(self.first_test_batch()[0], expected)
        self.assertIn("Both phases read the same", self.succeed("check", "--solver", self.SOLVER))

    def test_refusals(self):
        os.truncate("examples/test_floats/data.mdb", 20_000)
        self.write("examples/train.txt", "an image/train0.png\n")
        for kind, sections, fragment in [
            ("Data", LMDB.replace("backend: LMDB", ""), "LevelDB is not read"),
            ("Data", LMDB.replace("8", "8 scale: 2"), "scale in transform_param only"),
            ("Data", LMDB.replace("_lmdb", "_floats"), "test_floats: cut off"),
            ("Data", LMDB + SCALED % 'mean_file: "lost"', "mean_file lost is not there"),
            ("Data", LMDB + SCALED % 'mean_file: "examples/test.txt"', "no BlobProto"),
            ("Data", LMDB + SCALED % "mean_value: [1, 2]", "mean needs one number, or 3"),
            ("Data", LMDB + SCALED % "crop_size: 12", "crop_size 12 is larger"),
            ("ImageData", LISTED % "", "line 1 must be a path and a label"),
            ("HDF5Data", HDF5 + SCALED % "", "transform_param has no effect"),
        ]:
            with self.subTest(fragment):
                self.use(kind, sections)
                self.assert_refused(["check", "--solver", self.SOLVER], fragment)
