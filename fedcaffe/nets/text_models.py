"""The models for text that the setting `model` knows by name, and their options."""

from __future__ import annotations

from typing import Any, Dict, List, Literal, Union

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from layers.loading.plugins import Choice
from layers.loading.settings import Settings

ADAPTER = "adapter"
"""The folder of a run that holds a pretrained model's trained tensors, as peft stores them."""
ADAPTER_WEIGHTS = f"{ADAPTER}/adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
VOCABULARY = "vocabulary.json"


class TextModel(Choice):
    @property
    def arguments(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"name"})


class LSTM(TextModel):
    """A word LSTM. To predict next words, its last layer shares the embedding's weights.

    Press and Wolf, Using the Output Embedding to Improve Language Models, 2017.
    """

    size: PositiveInt = 200
    """The width of the embedding, and of each layer."""
    layers: PositiveInt = 2
    """How many LSTM layers."""
    dropout: float = Field(default=0.2, ge=0, lt=1)
    """The share of values that is dropped before, between and after them."""


class LoRA(Settings):
    rank: PositiveInt = 8
    """The rank of the product that is added to each adapted matrix."""
    alpha: PositiveFloat = 16
    """The product is multiplied by alpha / rank."""
    dropout: float = Field(default=0, ge=0, lt=1)
    """The share of an adapter's inputs that is dropped."""
    targets: Union[Literal["attention", "all-linear"], List[str]] = "attention"
    """The layers to adapt: those of queries and values, all linear ones, or a list of names."""


class HuggingFace(TextModel):
    """A pretrained classifier or causal language model. Only adapters and head are trained.

    Hu et al., LoRA: Low-Rank Adaptation of Large Language Models, 2022.
    """

    id: str = Field(min_length=1)
    """Its name on the Hugging Face hub, or its folder."""
    lora: LoRA = LoRA()
    new_head: bool = False
    """Replace the head of a model that already classifies, to learn the data's own classes."""
    config: Dict[str, Any] = {}
    """Changes to its `config.json`, such as its rates of dropout."""
    remote_code: bool = False
    """Run the Python code that comes with it. Without this, such a model is refused."""

    @field_validator("config")
    @classmethod
    def _refuse_code(cls, given: dict[str, Any]) -> dict[str, Any]:
        for key in (key for key in given if key.startswith("_") or key == "auto_map"):
            raise ValueError(f"'{key}' chooses code, and cannot be changed")
        return given


TEXT_MODELS: dict[str, type[TextModel]] = {"lstm": LSTM, "huggingface": HuggingFace}
