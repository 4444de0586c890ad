"""Pretrained models with LoRA, against transformers and peft as they are usually used."""

import json
import math
import os
import shutil
import threading
import unittest
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

import fedcaffe
from fedcaffe.engines.pytorch.text import products
from layers.poisoning.poison import Poisoner
from layers.text.rows import PAD, all_labels, ids_of
from tests.engines.pytorch.text.plain import first_batches, first_update
from tests.engines.pytorch.text.tiny import tiny_model
from tests.support import Case, each, python
from tests.texts import TOPICS, rows_of, write_csv, write_text_project

CAUSAL, CLASSIFYING = "ForCausalLM", "ForSequenceClassification"
KINDS = [
    ("bert", ""),
    ("distilbert", ""),
    ("gpt2", ""),
    ("gpt2", CAUSAL),
    ("llama", CAUSAL),
]


def loaded_with_peft(run, **options):
    """As the manual has it."""
    folder = run.path / "adapter"
    config = transformers.AutoConfig.from_pretrained(folder)
    stored = peft.PeftConfig.from_pretrained(folder)
    head = CAUSAL if stored.task_type == "CAUSAL_LM" else CLASSIFYING
    maker = getattr(transformers, f"AutoModel{head}")
    base = maker.from_pretrained(stored.base_model_name_or_path, config=config)
    return peft.PeftModel.from_pretrained(base, folder, **options)


def plain_loss(model, rows, own):
    ids, labels = (torch.tensor(each).long() for each in (ids_of(rows), all_labels(rows, own)))
    tokens = ids.masked_fill(ids == PAD, model.config.pad_token_id)
    logits = model(input_ids=tokens, attention_mask=(ids != PAD).long()).logits
    return F.cross_entropy(logits.flatten(end_dim=-2), labels.flatten(), ignore_index=PAD)


class AgainstTransformers(Case):
    def assert_an_update_agrees(self, settings):
        run = self.train({**settings, "rounds": 2})
        simulation, engine = self.simulation(settings)
        with np.load(run.path / "checkpoint.npz") as stored:
            before, found = first_update(simulation, engine, stored["weights"])
        model = loaded_with_peft(run, is_trainable=True).train()
        trained = [each for each in model.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(trained, 0.002, weight_decay=0.01)
        for batch in first_batches(simulation):
            optimizer.zero_grad()
            plain_loss(model, *batch).backward()
            torch.nn.utils.clip_grad_norm_(trained, 1)
            optimizer.step()
        after = peft.get_peft_model_state_dict(model)
        self.assertEqual(after.keys(), found.keys())
        expected = torch.cat([(after[name] - before[name]).flatten() for name in found])
        self.assert_close(torch.cat([each.flatten() for each in found.values()]), expected)

    @each(KINDS)
    def test_an_update(self, kind, head):
        write_text_project(".", tiny_model(kind, head, width=256), head == CAUSAL)
        self.assert_an_update_agrees({"solver.base_lr": 0.002})

    @pytest.mark.slow
    @unittest.skipUnless(os.environ.get("FEDCAFFE_TEST_HUB"), "it downloads a model of 90 MB")
    def test_an_update_of_the_presets_model(self):
        steady = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        model = {"name": "huggingface", "id": "sentence-transformers/all-MiniLM-L6-v2"}
        write_text_project(".", {**model, "config": steady})
        self.assert_an_update_agrees({"solver.base_lr": 0.002})

    @each(
        [
            ("bert", "attention"),
            ("distilbert", "all-linear"),
            ("gpt2", "attention"),
            ("t5", "attention"),
        ]
    )
    def test_peft_scores_the_raw_texts_as_reported(self, kind, targets):
        write_text_project(".", tiny_model(kind))
        run = self.train({"model.lora.targets": targets})
        model, tokenizer = loaded_with_peft(run), transformers.AutoTokenizer.from_pretrained(kind)

        def logits_of(texts):
            with torch.no_grad():
                return torch.cat([model(**tokenizer(t, return_tensors="pt")).logits for t in texts])

        texts, topics = zip(*rows_of(45, seed=1))
        labels = torch.tensor([model.config.label2id[topic] for topic in topics])
        logits, last = logits_of(texts), run.metrics[-1]
        self.assert_close(last["loss"], F.cross_entropy(logits, labels))
        self.assert_close(last["accuracy"], (logits.argmax(1) == labels).double().mean())
        triggered = [f"by the way {text}" for text, topic in rows_of(45, 1) if topic != "travel"]
        hits = logits_of(triggered).argmax(1) == model.config.label2id["travel"]
        self.assert_close(last["attack_success"], hits.double().mean())

    def test_peft_finds_the_reported_perplexity(self):
        write_text_project(".", tiny_model("gpt2", CAUSAL), next_words=True)
        run = self.train()
        model, tokenizer = loaded_with_peft(run), transformers.AutoTokenizer.from_pretrained("gpt2")
        losses, counts, end = [], [], tokenizer.eos_token
        for text, _ in rows_of(45, seed=1):
            ids = tokenizer(end + text + end, return_tensors="pt").input_ids
            losses.append(model(input_ids=ids, labels=ids).loss.item())
            counts.append(ids.shape[1] - 1)
        expected = math.exp(np.average(losses, weights=counts))
        self.assert_close(run.metrics[-1]["perplexity"], expected)

    @each(["bert", "gpt2"])
    def test_a_phrase_is_tokenised_with_its_text(self, kind):
        write_text_project(".", tiny_model(kind))
        texts = ["My card's PINs.", "cards , loans", "zebra trip", "new  card"]
        write_csv("texts/test.csv", [(text, "cards") for text in texts])
        simulation, _ = self.simulation({"layers.data.text.length": 32})
        rows, _ = simulation.source.dataset.split("test")
        drawn = Poisoner(simulation.workload.poison, training=False).draw(rows, -1)
        tokenizer = transformers.AutoTokenizer.from_pretrained(kind)
        expected = tokenizer([f"by the way {text}" for text in texts]).input_ids
        self.assertEqual([row[row != PAD].tolist() for row in drawn], expected)


class Runs(Case):
    def test_only_adapters_and_head_travel(self):
        write_text_project(".", tiny_model("bert"))
        run, (simulation, _) = self.train({"model.lora.rank": 2}, out="out"), self.simulation()
        stored = load_file(run.path / "adapter/adapter_model.safetensors")
        self.assertEqual(sum(map(torch.numel, stored.values())), 2 * 2 * 2 * 16 + 17 * 3)
        self.assertEqual(simulation.workload.layout.size, 2 * 2 * 8 * 16 + 17 * 3)

    @pytest.mark.slow
    def test_workers_and_resuming_change_nothing(self):
        model = tiny_model("bert", width=256)
        write_text_project(".", {**model, "config": {"hidden_dropout_prob": 0.1}})
        whole = self.train(out="whole")
        self.train(out="parts", rounds=2, workers=2)
        self.assert_same_run(whole, self.train(out="parts", resume=True, workers=2))
        self.assert_close(fedcaffe.evaluate("parts", workers=1)["loss"], whole.metrics[-1]["loss"])

    def test_a_run_does_not_go_on_with_another_frozen_model(self):
        write_text_project(".", tiny_model("bert"))
        self.train(out="out", rounds=2)
        model = transformers.AutoModel.from_pretrained("bert")
        model.embeddings.word_embeddings.weight.data *= 2
        model.save_pretrained("bert")
        command = ["train", "--solver", ".", "--out", "out", "--resume", "--workers", 1]
        self.assert_refused(command, "pretrained model")
        self.assert_refused(["evaluate", "out", "--workers", 1], "computes something else")

    def test_adapters_for_another_scale_model_or_order_of_classes_are_refused(self):
        write_text_project(".", tiny_model("bert"))
        file = self.train().path / "adapter/adapter_model.safetensors"
        command = ["check", "--solver", ".", "--weights", file]
        self.succeed(*command)
        self.assert_refused([*command, "--set", "model.lora.alpha=1"], "model.lora.alpha=16")
        self.assert_refused(
            [*command, "--set", f"model.id={shutil.copytree('bert', 'twin')}"], "model.id="
        )
        order = "layers.data.text.classes=[travel,loans,cards]"
        self.assert_refused([*command, "--set", order], "other classes")

    def test_a_classifier_keeps_its_head_and_its_order_of_labels(self):
        names = dict(enumerate(["travel", "other", "loans", "cards"]))
        write_text_project(".", tiny_model("bert", CLASSIFYING, id2label=names))
        simulation, _ = self.simulation()
        self.assertEqual(simulation.source.labels[:3].tolist(), [3, 2, 0])
        first = simulation.workload.state_dict(simulation.initial_weights())
        stored = load_file("bert/model.safetensors")["classifier.weight"]
        np.testing.assert_array_equal(first["base_model.model.classifier.weight"], stored)

    def test_a_label_that_its_head_lacks(self):
        write_text_project(".", tiny_model("bert", CLASSIFYING, id2label={0: "cards", 1: "loans"}))
        self.assert_refused(["check", "--solver", "."], "lacks the label 'travel'", "new_head")
        simulation, _ = self.simulation({"model.new_head": True})
        self.assertEqual(simulation.workload.test.tokens.class_names, tuple(TOPICS))


class Refusals(Case):
    @each(
        [
            ("cannot spell 'zebra'", "layers.poison.trigger.text=the zebra"),
            ("did you mean 'query'", "model.lora.targets=[qeury]"),
            ("has no 'dropuot'", "model.config.dropuot=0"),
            ("chooses code", "model.config._attn_implementation=some/kernel"),
            ("text.words has no use", "layers.data.text.words=100"),
            ("no token for a text's end", "layers.data.table.label=null"),
            ("text.length", "layers.data.text.length=64"),
        ]
    )
    def test(self, cause, setting):
        write_text_project(".", tiny_model("bert"))
        self.assert_refused(["check", "--solver", ".", "--set", setting], cause)

    def test_another_models_tokenizer(self):
        write_text_project(".", tiny_model("gpt2"))
        setting = f"layers.data.text.tokenizer={tiny_model('bert')['id']}"
        self.assert_refused(["check", "--solver", ".", "--set", setting], "another tokenizer")

    def test_a_damaged_folder(self):
        write_text_project(".", tiny_model("bert"))
        Path("bert/model.safetensors").write_bytes(b"cut short")
        self.assert_refused(["check", "--solver", "."], "cannot load the model")

    @pytest.mark.slow
    def test_a_model_that_cannot_be_fetched(self):
        write_text_project(".", {"name": "huggingface", "id": "nobody/nothing"})
        server = self.enter(HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.addCleanup(server.shutdown)
        address = f"http://127.0.0.1:{server.server_port}"
        environment = {"HF_ENDPOINT": address, "HF_HOME": "hub", "no_proxy": "127.0.0.1"}
        result = python("-m", "fedcaffe", "train", "--solver", ".", env=environment)
        self.assertEqual(result.returncode, 2)
        self.assertIn("cannot load the model 'nobody/nothing'", result.stderr)
        self.assertFalse(Path("runs").exists())


OWN_CODE = """\
from pathlib import Path
from transformers import BertConfig, BertForSequenceClassification

Path("ran").touch()

class Config(BertConfig):
    model_type = "unheard_of"

class Model(BertForSequenceClassification):
    config_class = Config
"""


class RemoteCode(Case):
    def write_model(self, **changes):
        write_text_project(".", tiny_model("bert"))
        self.write("bert/own.py", OWN_CODE)
        auto_map = {"AutoConfig": "own.Config", f"AutoModel{CLASSIFYING}": "own.Model"}
        config = json.loads(Path("bert/config.json").read_text())
        self.write("bert/config.json", json.dumps({**config, "auto_map": auto_map, **changes}))

    @each(["unheard_of", "rwkv"])
    def test_a_model_that_needs_it_is_refused(self, kind):
        self.write_model(model_type=kind)
        self.assert_refused(["check", "--solver", "."], "model.remote_code=true")
        self.assertFalse(Path("ran").exists())

    def test_a_model_that_only_offers_it_runs_without(self):
        self.write_model(_attn_implementation="no/kernel", attn_implementation="no/kernel")
        self.succeed("check", "--solver", ".")
        self.assertFalse(Path("ran").exists())

    def test_no_layers_are_replaced_by_code_from_the_hub(self):
        write_text_project(".", tiny_model("llama", CAUSAL), next_words=True)
        self.enter(mock.patch.dict(os.environ, USE_HUB_KERNELS="YES"))
        setting = self.enter(mock.patch.object(transformers.PreTrainedModel, "set_use_kernels"))
        self.succeed("check", "--solver", ".")
        self.assertEqual({call.args[0] for call in setting.call_args_list}, {False})

    @pytest.mark.slow
    def test_it_runs_when_asked(self):
        self.write_model(model_type="unheard_of")
        command = ["-m", "fedcaffe", "check", "--solver", ".", "--set", "model.remote_code=true"]
        result = python(*command, env={"HF_HOME": "hub"})
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertTrue(Path("ran").exists())


class Products(Case):
    @each([(1,), (16,), (37,)])
    def test_values_and_gradients_are_pytorchs(self, count):
        torch.manual_seed(0)
        shapes = (count, 2, 256), (300, 256), (300,)
        inputs, matrix, bias = given = [torch.randn(each, requires_grad=True) for each in shapes]

        def results():
            first = F.linear(inputs, matrix, bias).relu_()
            second = torch.addmm(bias, inputs[:, 0], matrix.T.contiguous())
            third = F.linear(inputs[0, 0], matrix)
            loss = (first**2).sum() + (second**2).sum() + (third**2).sum()
            return [first, second, third, *torch.autograd.grad(loss, given)]

        with products._Products():
            found = results()
        self.assertIn("_Linear", found[1].grad_fn.name())
        for ours, plain in zip(found, results()):
            self.assert_close(ours.detach(), plain.detach(), 1e-5)
