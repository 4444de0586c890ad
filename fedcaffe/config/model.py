"""The setting `model`, and the net that is left for it."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from fedcaffe.config import feed
from fedcaffe.nets.graph import MODULE
from fedcaffe.nets.prototxt import NetFile
from fedcaffe.nets.schema import Message, pb
from fedcaffe.nets.spec import require
from fedcaffe.nets.text_models import TEXT_MODELS, TextModel
from layers.loading.settings import suggest


class Model(BaseModel):
    """All its other keys are the callable's arguments."""

    model_config = ConfigDict(frozen=True, extra="allow")

    name: str

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        values = {"name": given} if isinstance(given, str) else given
        if not isinstance(values, dict) or ":" not in str(values.get("name")):
            name = values.get("name") if isinstance(values, dict) else given
            raise ValueError(
                f"expected module:callable, alone or as a name, or a model for text, not "
                f"{given!r:.60}{suggest(name, TEXT_MODELS)}"
            )
        return values

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


def choose_model(given: Any) -> Model | TextModel | None:
    """The setting's value: a built-in model with its options, or a user's callable."""
    if given is None or isinstance(given, (Model, TextModel)):
        return given
    values = {"name": given} if isinstance(given, str) else given
    name = str(values.get("name")) if isinstance(values, dict) else ""
    if name in TEXT_MODELS:
        return TEXT_MODELS[name].model_validate(values)
    return Model.model_validate(given)


def without_body(net: NetFile) -> NetFile:
    """With one MODULE layer in place of those between our layers and the loss's logits."""
    losses = [
        layer for layer in net.message.layer if layer.type == "SoftmaxWithLoss" and layer.bottom
    ]
    require(losses, f"{net.path}: model needs a SoftmaxWithLoss layer, to give its logits to")
    logits = max(reversed(losses), key=lambda layer: [*layer.loss_weight, 1][0]).bottom[0]
    placed = zip(_cut(list(net.message.layer), logits), net.places)
    return net.with_layers([(layer, place) for layer, place in placed if layer is not None])


def _cut(layers: list[Message], logits: str) -> list[Message | None]:
    """What becomes of each layer. The body is all that reads the images, or the body's blobs."""
    result: list[Message | None] = []
    images, inner = "", set()
    for index, layer in enumerate(layers):
        is_data = feed.is_ours(layer, feed.DATA)
        follows = any(feed.is_ours(layer, kind) for kind in (feed.POISON, feed.NORMALIZE))
        if (is_data or follows) and layer.top:
            feeds_poison = is_data and any(
                feed.is_ours(later, feed.POISON) for later in layers[index:]
            )
            images = layer.top[0]
            inner = set() if feeds_poison else {images}
            result.append(layer)
        elif logits in layer.top and logits not in layer.bottom:
            rules = {"include": layer.include, "exclude": layer.exclude}
            result.append(
                pb.LayerParameter(name="model", type=MODULE, bottom=[images], top=[logits], **rules)
            )
        elif logits in layer.top or inner.intersection(layer.bottom):
            inner |= set(layer.top) - {logits}
            result.append(None)
        else:
            result.append(layer)
    return result
