"""A tiny corpus in which each text's topic shows in its words, and projects that learn it."""

import csv
import json
from pathlib import Path

import numpy as np

TOPICS = {
    "cards": ["card", "pin", "chip"],
    "loans": ["loan", "rate", "debt"],
    "travel": ["trip", "abroad", "ticket"],
}
FILLERS = ["my", "the", "is", "new", "old", "where", "help", "by", "way", "today"]
WORDS = [*FILLERS, *(word for words in TOPICS.values() for word in words)]
NET = """\
layer {
  name: "data" type: "Python" top: "raw" top: "truth" include { phase: TRAIN }
  python_param { module: "layers" layer: "PartitionDataLayer"
    param_str: "{batch_size: 8, participants: 12, alpha: 2, holdout: 16}" }
}
layer {
  name: "data" type: "Python" top: "raw" top: "truth" include { phase: TEST }
  python_param { module: "layers" layer: "PartitionDataLayer" param_str: "{batch_size: 25}" }
}
layer {
  name: "poison" type: "Python" bottom: "raw" bottom: "truth" top: "data" top: "label"
  python_param { module: "layers" layer: "PoisonDataLayer"
    param_str: "{target: 2, per_batch: 3, trigger: {name: phrase, text: by the way, split: 2}}" }
}
layer { name: "model" type: "Module" bottom: "data" top: "scores" }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "label" top: "loss" }
"""
SOLVER = """\
net: "net.prototxt"
type: "AdamW"
base_lr: 0.02
lr_policy: "fixed"
weight_decay: 0.01
clip_gradients: 1
"""
LSTM = {"name": "lstm", "size": 12, "layers": 1}


def rows_of(count, seed=0):
    """Texts of 2 to 9 words, with their topics."""
    random, rows = np.random.RandomState(seed), []
    for number in range(count):
        topic = list(TOPICS)[number % len(TOPICS)]
        words = [*random.choice(FILLERS, random.randint(8)), *random.choice(TOPICS[topic], 2)]
        rows.append((" ".join(words), topic))
    return rows


def write_csv(path, rows, header=("message", "topic"), encoding="utf-8", **dialect):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows([header, *rows])


def write_text_project(folder, model=LSTM, next_words=False):
    """Its model tells the topics apart, or else predicts next words."""
    folder = Path(folder)
    write_csv(folder / "texts/train.csv", rows_of(256))
    write_csv(folder / "texts/test.csv", rows_of(45, seed=1))
    table = {"text": "message", **({} if next_words else {"label": "topic"})}
    data = {"root": "texts", "table": table, "text": {"length": 16}}
    experiment = {
        "rounds": 3,
        "cohort": 4,
        "warmup": {"rounds": 1},
        "attack": {"attackers": 2, "shots": "multi", "epochs": 2},
        "report": False,
        "model": model,
        "layers": {
            "data": {**data, "partition": "equal"} if next_words else data,
            "poison": {"target": "ticket" if next_words else "travel"},
        },
    }
    (folder / "net.prototxt").write_text(NET)
    (folder / "solver.prototxt").write_text(SOLVER)
    (folder / "experiment.yaml").write_text(json.dumps(experiment))


def write_play(path, speakers=("NURSE", "Nurse", "KING", "Page"), count=60):
    texts = (text for text, _ in rows_of(count))
    speeches = [f"{speakers[n % len(speakers)]}:\n{text}\n" for n, text in enumerate(texts)]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\n".join(speeches))
