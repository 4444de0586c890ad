"""A round of LoRA in a plain loop of transformers and peft, and the memory of a large cohort."""

from __future__ import annotations

import tempfile
import time
from importlib import import_module
from typing import Any, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import fedcaffe
from benchmarks import peers, work
from fedcaffe.engines.engine import Engine
from fedcaffe.simulation.prepared.setup import Simulation
from layers.text.rows import PAD, lengths_of


def _model(simulation: Simulation) -> Any:
    transformers, peft = import_module("transformers"), import_module("peft")
    settings: Any = simulation.experiment.model
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        settings.id, num_labels=simulation.workload.test.classes
    )
    lora = peft.LoraConfig(
        task_type="SEQ_CLS", r=settings.lora.rank, lora_alpha=settings.lora.alpha
    )
    return peft.get_peft_model(base, lora)


def _batches(
    rows: np.ndarray, labels: np.ndarray, size: int, by_length: bool
) -> Iterator[tuple[dict[str, Tensor], Tensor]]:
    """Each is padded to its longest text. The texts have been tokenised beforehand."""
    lengths = lengths_of(rows)
    order = np.argsort(lengths) if by_length else torch.randperm(len(rows)).numpy()
    for chosen in np.split(order, range(size, len(order), size)):
        ids = torch.from_numpy(rows[chosen, : lengths[chosen].max()]).long()
        inputs = {"input_ids": ids.clamp(min=0), "attention_mask": (ids != PAD).long()}
        yield inputs, torch.from_numpy(labels[chosen])


def _train(model: Any, simulation: Simulation, participant: int, by_length: bool) -> None:
    rule, source = simulation.workload.rule, simulation.source
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, rule.base_lr, weight_decay=rule.weight_decay, fused=True)
    examples = source.examples_of(source.shares[participant])
    for inputs, labels in _batches(*examples, source.settings.batch_size, by_length):
        optimizer.zero_grad()
        F.cross_entropy(model(**inputs).logits, labels).backward()
        torch.nn.utils.clip_grad_norm_(trained, rule.clip_gradients)
        optimizer.step()


def plain_loop(
    workload: str, data: str | None, by_length: bool = False
) -> list[tuple[float, float]]:
    """With `by_length` it sorts each participant's texts, which changes what a batch holds."""
    rank, ranks = peers.rank_and_count()
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
    simulation = work.simulation_of(workload, data, Engine("torch"))
    model, tests, times = _model(simulation), list(work.test_sets(simulation)), []
    trained = [each for each in model.parameters() if each.requires_grad]
    for round in work.ROUNDS:
        started, ids = time.perf_counter(), work.cohort(simulation, round)
        start = torch.nn.utils.parameters_to_vector(trained).detach()
        mean = torch.zeros_like(start)
        model.train()
        for participant in work.dealt(simulation, ids, ranks)[rank]:
            torch.nn.utils.vector_to_parameters(start.clone(), trained)
            _train(model, simulation, participant, by_length)
            mean += torch.nn.utils.parameters_to_vector(trained).detach() / len(ids)
        if ranks > 1:
            torch.distributed.all_reduce(mean)
        torch.nn.utils.vector_to_parameters(mean, trained)
        averaged = time.perf_counter()
        model.eval()
        with torch.inference_mode():
            for rows, labels in tests:
                own = rows[rank::ranks], labels[rank::ranks]
                for inputs, wanted in _batches(*own, size=32, by_length=by_length):
                    logits = model(**inputs).logits
                    F.cross_entropy(logits, wanted).item(), (logits.argmax(1) == wanted).sum()
        if ranks > 1:
            torch.distributed.barrier()
        times.append((averaged - started, time.perf_counter() - averaged))
    return work.timed(times)


def large_cohort(data: str | None, workers: int) -> float:
    """Train one round of 50 participants on DistilBERT. It gives the checkpoint's size, in MB."""
    settings = {
        "model.id": "distilbert/distilbert-base-uncased",
        "layers.data.participants": 300,
        "cohort": 50,
        "warmup.rounds": 0,
        "defence": "flame",
        "evaluation": {"images": 200, "parts": False},
    }
    with tempfile.TemporaryDirectory() as folder:
        flags: dict[str, Any] = {"engine": "torch", "gpu": "none", "rounds": 1, "workers": workers}
        done = fedcaffe.train(
            "banking77", "clean", settings=settings, data=data, out=folder, **flags
        )
        return (done.path / "checkpoint.npz").stat().st_size / 1e6
