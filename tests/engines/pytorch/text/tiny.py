"""Tiny models with their tokenizers, in folders as the hub has them."""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.texts import WORDS, rows_of


def _word_pieces():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, "##s", "'", "s", ".", ","]
    return transformers.BertTokenizer(vocab={piece: id for id, piece in enumerate(pieces)})


def _byte_pairs():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|endoftext|>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([text for text, _ in rows_of(200)], trainer)
    return transformers.GPT2Tokenizer(tokenizer_object=tokenizer)


def tiny_model(kind, head="", width=16, **config):
    """Write one into the folder `kind`, and give the setting `model` that names it."""
    tokenizer = _byte_pairs() if kind in ("gpt2", "llama") else _word_pieces()
    sizes = {"hidden_size": width, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes.update(vocab_size=len(tokenizer), max_position_embeddings=32, initializer_range=0.1)
    own = {
        "bert": {"intermediate_size": width},
        "distilbert": {"hidden_dim": width},
        "gpt2": {"bos_token_id": 0, "eos_token_id": 0},
        "t5": {
            "d_ff": width,
            "num_decoder_layers": 1,
            "eos_token_id": 3,
            "decoder_start_token_id": 0,
        },
        "llama": {"intermediate_size": width},
    }
    settings = transformers.AutoConfig.for_model(kind, **sizes, **own[kind], **config)
    for key in settings.to_dict():
        if "drop" in key:
            setattr(settings, key, 0.0)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    getattr(transformers, f"AutoModel{head}").from_config(settings).save_pretrained(kind)
    tokenizer.save_pretrained(kind)
    return {"name": "huggingface", "id": str(Path(kind).resolve())}
