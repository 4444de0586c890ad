"""Federated runs on tokens, against plain PyTorch loops."""

import html
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import fedcaffe
from fedcaffe.engines.pytorch.text import grouping
from fedcaffe.engines.pytorch.text.lstm import WordLSTM
from fedcaffe.engines.tasks import Request
from fedcaffe.nets.text_models import LSTM
from layers.data.batches import ROOT_SET
from layers.text.rows import PAD, all_labels, ids_of, with_own_label_alone
from tests.engines.pytorch.text.plain import first_batches, first_update
from tests.support import Case, each, final_weights
from tests.texts import LSTM as SMALL
from tests.texts import rows_of, write_csv, write_text_project

OWN = "tests.engines.pytorch.text.text_models"
STEADY = {**SMALL, "dropout": 0}
SGD = {"solver": {"type": "SGD", "base_lr": 0.5, "weight_decay": 0, "clip_gradients": -1}}


def plain_lstm(simulation, state):
    module = WordLSTM(LSTM(**STEADY), simulation.workload.test.tokens)
    module.load_state_dict({name: torch.as_tensor(values) for name, values in state.items()})
    return module


def plain_logits(module, rows, own):
    """At every label, from one batch at its full length."""
    ids, labels = (torch.tensor(each).long() for each in (ids_of(rows), all_labels(rows, own)))
    wanted = labels != PAD if rows.ndim == 3 else None
    return module(ids.clamp(min=0), ids != PAD, wanted), labels[labels != PAD]


class AgainstPlainLoops(Case):
    @each([("topics", False), ("words", True)])
    def test_an_update_with_adamw_and_clipping(self, _, next_words):
        write_text_project(".", STEADY, next_words)
        simulation, engine = self.simulation({"local_epochs": 2, "solver.clip_gradients": 0.1})
        before, found = first_update(simulation, engine)
        module = plain_lstm(simulation, before)
        optimizer = torch.optim.AdamW(module.parameters(), 0.02, weight_decay=0.01)
        for batch in first_batches(simulation):
            optimizer.zero_grad()
            F.cross_entropy(*plain_logits(module, *batch)).backward()
            self.assertGreater(torch.nn.utils.clip_grad_norm_(module.parameters(), 0.1), 0.1)
            optimizer.step()
        for name, values in module.state_dict().items():
            self.assert_close(found[name], values - before[name])

    def test_perplexity_and_accuracy_count_every_word(self):
        write_text_project(".", STEADY, next_words=True)
        run = self.train()
        simulation, _ = self.simulation()
        module = plain_lstm(simulation, torch.load(run.path / "final.pt"))
        logits, labels = plain_logits(module, *simulation.source.dataset.split("test"))
        self.assertEqual(len(labels), sum(len(text.split()) + 1 for text, _ in rows_of(45, 1)))
        last = run.metrics[-1]
        self.assert_close(last["perplexity"], math.exp(F.cross_entropy(logits, labels).item()))
        self.assert_close(last["accuracy"], (logits.argmax(1) == labels).double().mean())

    def test_tied_weights_travel_once(self):
        write_text_project(".", STEADY, next_words=True)
        simulation, _ = self.simulation()
        module = WordLSTM(LSTM(**STEADY), simulation.workload.test.tokens)
        self.assertIs(module.decoder.weight, module.encoder.weight)
        self.assertEqual(
            simulation.workload.layout.size, sum(map(torch.numel, module.parameters()))
        )


class Runs(Case):
    @each([("topics", False), ("words", True)])
    def test_it_learns_and_the_backdoor_takes(self, _, next_words):
        write_text_project(".", STEADY, next_words)
        attack = {"whole_trigger": True, "start": 9, "epochs": 6, "rate_drops": False}
        rows = self.train({"rounds": 18, "attack": attack}).metrics
        self.assertLess(rows[7]["attack_success"], 0.2)
        self.assertGreater(rows[-1]["attack_success"], 0.9)
        self.assertLess(rows[-1]["loss"], 0.9 * rows[0]["loss"])
        self.assertEqual("perplexity" in rows[0], next_words)

    @each([("topics", False), ("words", True)])
    @pytest.mark.slow
    def test_workers_and_resuming_change_nothing(self, _, next_words):
        write_text_project(".", next_words=next_words)
        settings = {"attack.sending": "adaptive", "defence": "foolsgold"}
        whole = self.train(settings, out="whole")
        self.train(settings, out="parts", rounds=2, workers=2)
        self.assert_same_run(whole, self.train(settings, out="parts", resume=True, workers=2))

    @each([("topics", False), ("words", True)])
    def test_other_texts_are_scored_in_the_runs_own_vocabulary(self, _, next_words):
        write_text_project(".", next_words=next_words)
        run = self.train()
        write_csv("texts/train.csv", [("zebra debt", "loans"), ("debt trip", "travel")] * 99)
        scores = fedcaffe.evaluate(run.path, data="texts", workers=1)
        self.assert_close(scores["loss"], run.metrics[-1]["loss"])

    def test_weights_for_another_vocabulary_of_the_same_size_are_refused(self):
        write_text_project(".")
        run = self.train()
        write_csv("texts/train.csv", [*rows_of(256), *[("debt debt", "cards")] * 99])
        command = ["check", "--solver", ".", "--weights", run.path / "final.pt"]
        self.assert_refused(command, "another vocabulary")
        self.succeed(*command, "--set", f"layers.data.text.tokenizer={run.path}/vocabulary.json")

    def test_a_target_in_quotes_is_a_name(self):
        write_text_project(".", next_words=True)
        write_csv("texts/train.csv", [*rows_of(256), ("7", "cards")])
        command = ["check", "--solver", ".", "--set"]
        self.assert_refused([*command, "layers.poison.target=7"], "in quotes")
        self.assertIn("Target: '7'", self.succeed(*command, "layers.poison.target='7'"))

    def test_the_report_shows_texts_as_text(self):
        write_text_project(".")
        markup = "<b>x</b>"
        for split, count in (("train", 256), ("test", 45)):
            rows = [(f"{text} <", topic.replace("cards", markup)) for text, topic in rows_of(count)]
            write_csv(f"texts/{split}.csv", rows[::-1])
        page = (self.train({"report": True}).path / "report.html").read_text(encoding="utf-8")
        self.assertRegex(page, r"<td>by the way [a-z ]+ &lt;</td><td>travel</td>")
        self.assertIn(html.escape(markup), page)
        self.assertNotIn(markup, page)

    def test_pruning_tied_weights_costs_no_more_than_it_may(self):
        write_text_project(".", STEADY, next_words=True)
        settings = {"rounds": 12, "repair": {"name": "prune", "accuracy_loss": 0}}
        run, (simulation, _) = self.train(settings), self.simulation()
        rows, labels = simulation.source.examples_of(simulation.source.share(ROOT_SET))
        counts = []
        for state in (
            simulation.workload.state_dict(final_weights(run)),
            torch.load(run.path / "final.pt"),
        ):
            logits, _ = plain_logits(
                plain_lstm(simulation, state), with_own_label_alone(rows), labels
            )
            counts.append((logits.argmax(1).numpy() == labels).sum())
        self.assertGreaterEqual(counts[1], counts[0])

    def test_a_model_that_diverges_scores_nothing(self):
        write_text_project(".", STEADY, next_words=True)
        simulation, engine = self.simulation()
        broken = np.full(simulation.workload.layout.size, np.nan, np.float32)
        ((marks,),) = engine.marks(broken, [Request(np.arange(5))])
        self.assertFalse((marks[..., 0] == marks[..., 2])[marks[..., 0] != PAD].any())

    @given(st.lists(st.integers(1, 200), min_size=1, max_size=40), st.integers(1, 1024))
    def test_groups_hold_each_row_once_and_fit(self, lengths, most):
        groups = grouping.like_lengths(np.array(lengths), most)
        self.assertEqual(sorted(np.concatenate(groups)), list(range(len(lengths))))
        for group in groups:
            self.assertTrue(len(group) == 1 or len(group) * np.array(lengths)[group].max() <= most)


class OwnModules(Case):
    def setUp(self):
        super().setUp()
        write_text_project(".", f"{OWN}:Bag")

    def test_only_a_module_that_ignores_padding_is_spared_it(self):
        self.assertIn("like length", self.train(out="a").info["model"])
        self.assertIn("full length", self.train({"model": f"{OWN}:Maskless"}).info["model"])

    def test_its_own_loss_and_scores(self):
        doubled = self.train({**SGD, "model": f"{OWN}:Doubled", "solver.base_lr": 0.25}, out="a")
        self.assert_close(final_weights(doubled), final_weights(self.train(SGD)))
        self.assertEqual((doubled.metrics[-1]["loss"], doubled.metrics[-1]["accuracy"]), (7, 1))

    def test_its_own_loss_leaves_a_poisoned_row_its_weight(self):
        write_text_project(".", next_words=True)
        for split, count in (("train", 256), ("test", 45)):  # Of one length, so all weigh the same.
            rows = [(" ".join((text.split() * 4)[:5]), topic) for text, topic in rows_of(count)]
            write_csv(f"texts/{split}.csv", [*rows, *[("by the way my ticket", "")] * 9])
        runs = [
            self.train({**SGD, "model": f"{OWN}:{name}"}, out=name)
            for name in ("Bigram", "OwnBigram")
        ]
        self.assert_close(*map(final_weights, runs))

    def test_tags_by_position(self):
        data = {"dataset": f"{OWN}:tagged", "root": None, "table": None, "partition": "equal"}
        poison = {"target": 2, "trigger": {"text": "3 3"}}
        settings = {"layers.data": data, "layers.poison": poison, "attack.attackers": 0}
        last = self.train({**settings, "model": f"{OWN}:Bigram", "rounds": 30}).metrics[-1]
        self.assertEqual(last["accuracy"], 1)
        self.assertNotIn("perplexity", last)

    def test_no_logits_leave_a_worker_that_scores_50000_classes(self):
        data = {"dataset": f"{OWN}:many_words", "root": None, "table": None, "partition": "equal"}
        poison = {"target": 2, "trigger": {"text": "3 3"}}
        settings = {"layers.data": {**data, "text": {"length": 64}}, "layers.poison": poison}
        simulation, engine = self.simulation({**settings, "model": SMALL})
        (marks,) = engine.marks(simulation.initial_weights(), [Request(np.arange(40))])
        self.assertEqual(marks.size, 40 * 64 * 3)
        self.assert_close(marks[..., 1].mean(), math.log(50_000), 1e-3)

    def test_a_trigger_of_ones_own(self):
        run = self.train({"layers.poison.trigger": f"{OWN}:Shouting", "report": True})
        self.assertRegex(Path(run.path, "report.html").read_text("utf-8"), ">help [a-z ]+ help<")


class Refusals(Case):
    @each(
        [
            ("cannot spell 'zebra'", "layers.poison.trigger.text=the zebra"),
            ("no class 'travle'", "layers.poison.target=travle"),
            ("target", "layers.poison.target=3"),
            ("quote it", "layers.poison.target=no"),
            ("pixels needs pixels", "layers.poison.trigger=pixels"),
            ("no room", "layers.data.text.length=3"),
            ("normalize is for", "normalize=auto"),
            ("Set model to lstm", "model=null"),
            ("did you mean 'lstm'", "model=lsmt"),
            ("batch_scores must give", f"model={OWN}:BadScores"),
            ("lacks the label", "layers.data.text.classes=[cards,loans]"),
        ]
    )
    def test_before_any_work(self, cause, setting):
        write_text_project(".")
        self.assert_refused(["train", "--solver", ".", "--out", "out", "--set", setting], cause)
        self.assertFalse(Path("out").exists())

    @each(
        [
            ("sees the word", f"model={OWN}:Peeking"),
            ("cannot spell 'zebra'", "layers.poison.target=zebra"),
            ("2 tokens", "layers.poison.target=new card"),
        ]
    )
    def test_with_next_words(self, cause, setting):
        write_text_project(".", next_words=True)
        self.assert_refused(["check", "--solver", ".", "--set", setting], cause)

    def test_a_text_model_on_images(self):
        self.project()
        self.assert_refused(["check", "--solver", ".", "--set", "model=lstm"], "neither texts")
