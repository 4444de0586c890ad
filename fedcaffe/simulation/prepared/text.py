"""Fits a data layer's text settings to the model, and refuses what cannot work on tokens."""

from __future__ import annotations

from typing import Iterator

from fedcaffe.config import feed
from fedcaffe.config.experiment import ExperimentSettings
from fedcaffe.engines.kind import EngineKind
from fedcaffe.nets.graph import MODULE
from fedcaffe.nets.prototxt import NetFile
from fedcaffe.nets.spec import require
from fedcaffe.nets.text_models import HuggingFace, TextModel
from layers.data import datasets
from layers.data.batches import DataSettings, Source
from layers.data.datasets.arrays import Dataset
from layers.loading.settings import InputError
from layers.poisoning.poison import PoisonSettings, draws_values
from layers.text import hub
from layers.text.rows import lengths_of
from layers.text.settings import TextSettings
from layers.text.vocabulary import Numerals

_SCORERS = {"SoftmaxWithLoss": "loss_param", "Accuracy": "accuracy_param"}


def for_model(data: DataSettings, experiment: ExperimentSettings, kind: EngineKind) -> DataSettings:
    """The settings with a pretrained model's tokenizer and classes, unless they name others."""
    model = experiment.model
    if data.text or datasets.is_text(data.dataset, data.table) or isinstance(model, TextModel):
        kind.check_tokens()
    if not isinstance(model, TextModel):
        return data
    text = data.text or TextSettings()
    if isinstance(model, HuggingFace):
        _require_its_vocabulary(model, text)
        classes = text.classes or kind.head_classes(model)
        text = text.model_copy(update={"tokenizer": text.tokenizer or model.id, "classes": classes})
    return data.model_copy(update={"text": text})


def _require_its_vocabulary(model: HuggingFace, text: TextSettings) -> None:
    has_one = f"{model.id} has its own vocabulary; set layers.data.text"
    require(not text.words, f"text.words has no use, as {has_one}.words=null")
    if text.tokenizer in (None, model.id):
        return
    try:
        own = hub.named_vocabulary(model.id)
    except InputError:
        return  # Its folder has no tokenizer, which is what the setting is for.
    is_same = hub.named_vocabulary(str(text.tokenizer)) == own
    require(is_same, f"{text.tokenizer} is another tokenizer, and {has_one}.tokenizer=null")


def require_plain_target(poison: PoisonSettings, dataset: Dataset) -> None:
    """Refuse a number where it might mean the word, or the class, that is written that way."""
    tokens, target = dataset.tokens, poison.target
    if tokens is None or isinstance(target, str) or isinstance(dataset.vocabulary, Numerals):
        return
    could_be_a_name = tokens.predicts_words or str(target) in tokens.class_names
    if could_be_a_name and dataset.name_of(target) != str(target):
        raise InputError(
            f"target: {target} is the number of '{dataset.name_of(target)}'. Give the name in "
            f"quotes, as in --set \"layers.poison.target='{target}'\""
        )


def check_for_tokens(
    net: NetFile, experiment: ExperimentSettings, poison: PoisonSettings | None
) -> None:
    """Refuse the layers and the settings that would be left out, as only the model runs."""
    require(
        experiment.model,
        f"{net.path}: the data has texts or token ids, which no net of Caffe layers can read. Set "
        "model to lstm, huggingface or a module of your own. Whole numbers are taken for token "
        "ids, so give other inputs as floats",
    )
    for index, layer in enumerate(net.message.layer):
        is_ours = feed.is_ours(layer, feed.DATA) or feed.is_ours(layer, feed.POISON)
        if is_ours or layer.type == MODULE:
            continue
        if layer.type not in _SCORERS or layer.HasField(_SCORERS[layer.type]) or layer.loss_weight:
            raise InputError(
                f"{net.where(index)}: for tokens, a net has only its data and poison layers, the "
                "model, and a SoftmaxWithLoss and an Accuracy layer without options"
            )
    losses = [layer for layer in net.message.layer if layer.type == "SoftmaxWithLoss"]
    require(len(losses) < 2, f"{net.path}: for tokens, a net has one loss")
    require(not experiment.reference_csv, "reference_csv: the DBA code's tables are not for text")
    method = experiment.attack.method
    trigger = poison.trigger if poison and draws_values(poison.trigger) else None
    brought_it = trigger and method.defaults.get("layers.poison.trigger") == trigger.name
    if method.needs_pixels or brought_it:
        raise InputError(f"attack.method: {method.name} needs pixels, and the data is text")


def notices_of(source: Source, poison: PoisonSettings | None) -> Iterator[str]:
    tokens = source.dataset.tokens
    if tokens is None:
        return
    task = "a label at each position" if tokens.by_position else "a label for each text"
    task = "next words" if tokens.predicts_words else task
    lengths, most = lengths_of(source.images), source.shape[-1]
    yield (
        f"Text: {len(lengths):,} training rows of {lengths.mean():.1f} tokens on average, from a "
        f"vocabulary of {tokens.vocabulary:,}, with {task}"
    )
    if holdout := source.settings.holdout:
        yield f"The server keeps {holdout:,} of those rows as its root set (layers.data.holdout)"
    if poison:
        yield f"Target: '{source.dataset.name_of(poison.label)}'"
    if not tokens.by_position and (full := int((lengths == most).sum())):
        yield f"{full:,} texts fill all {most} tokens of text.length, and any more of them is cut"
