"""A project that meets every rule that format 2 changed. `fixtures/format1_rules` is its run."""

from pathlib import Path

import numpy as np
from PIL import Image

from tests.support import BODY, SOLVER, write_project

PLUGINS = """
import numpy as np, fedcaffe, layers

class Striped(layers.Partition):
    def split(self, labels, participants, alpha, seed):
        return [np.arange(start, len(labels), participants) for start in range(participants)]

class Masked(fedcaffe.Defence):
    def aggregate(self, updates, context, state):
        step = updates.mean(axis=0) / (1 + state.get("7", 0))
        return step, np.ones(len(updates), bool), {7: 0.5}
"""
EXPERIMENT = """
rounds: 2
cohort: 4
local_epochs: 2
defence: "mine:Masked"
attack: {attackers: 1, shots: multi, epochs: 5}
layers:
  data: {root: images, participants: 6, partition: "mine:Striped"}
  poison: {trigger: {name: patch, image: logo.png}}
report: false
"""


def write_images():
    random = np.random.RandomState(0)
    for label in range(12):
        Path(f"images/{label}").mkdir(parents=True)
        for index in range(0 if label == 1 else 15):
            pixels = random.randint(0, 90, (8, 8)).astype(np.uint8)
            pixels[label % 8, : 4 + 4 * (label < 8)] += 150
            name = f"images/{label}/{index}.{'png' if index else 'jfif'}"
            Image.fromarray(pixels).save(name, "PNG")


def write():
    write_images()
    Image.new("RGBA", (4, 4), (255, 255, 255, 60)).save("logo.png")
    Path("mine.py").write_text(PLUGINS)
    smooth = BODY.replace("ReLU", "TanH").replace("MAX", "AVE")
    body = smooth.replace(
        "inner_product_param { num_output: 4", "inner_product_param { num_output: 12"
    )
    write_project(Path(), body, SOLVER + "iter_size: 2", EXPERIMENT)
    net = Path("net.prototxt")
    net.write_text(
        net.read_text().replace('top: "truth"', 'top: "truth" transform_param { scale: 2 }')
    )
