"""Texts and token ids become rows of tokens, and a phrase is written into them."""

import pickle
import unittest
from pathlib import Path
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from layers import InputError
from layers.data import datasets
from layers.data.datasets.table_settings import TableSettings
from layers.poisoning.phrases import Phrase
from layers.text import hub
from layers.text.rows import PAD, all_labels, padded, shaped_like
from layers.text.settings import TextSettings
from layers.text.vocabulary import Words
from tests.support import ENGINE, Case, each
from tests.texts import WORDS, rows_of, write_csv, write_play, write_text_project

TABLE = TableSettings(text="message", label="topic")
VOCABULARY = Words.commonest(WORDS, 100)


class Tables(Case):
    def load(self, rows, name="texts", table=TABLE, text=None, **saving):
        write_csv(f"{name}/train.csv", rows, **saving)
        write_csv(f"{name}/test.csv", [("my zebra card", "cards")], **saving)
        return datasets.load("auto", name, table=table, text=text)

    def test_texts_and_their_labels_come_back(self):
        dataset = self.load(rows_of(30))
        rows, labels = dataset.split("train")
        found = zip(dataset.texts_of(rows), map(dataset.name_of, labels))
        self.assertEqual(list(found), rows_of(30))

    def test_the_vocabulary_knows_nothing_of_the_test_texts(self):
        dataset = self.load(rows_of(30))
        self.assertEqual(dataset.texts_of(dataset.split("test")[0]), ["my ⟨unknown⟩ card"])

    def test_words_that_look_like_gaps_or_numbers_stay_text(self):
        texts = ["NA", "null", "None", "007", "1e5", "true"]
        dataset = self.load([(text, "cards") for text in texts] + [("12", "loans")])
        found = dataset.texts_of(dataset.split("train")[0])
        self.assertEqual(found, [*map(str.lower, texts), "12"])

    @each(
        [
            ("mark", {"encoding": "utf-8-sig"}),
            ("semicolons", {"delimiter": ";"}),
            ("tabs", {"delimiter": "\t"}),
            ("quoted", {"quoting": 1, "lineterminator": "\n"}),
        ]
    )
    def test_a_file_as_it_is_saved_gives_the_same(self, name, saving):
        rows = [*rows_of(9), ('café, "new"; old\nsecond line', "cards")]
        self.assertEqual(self.load(rows, name, **saving).checksum, self.load(rows).checksum)

    @each(["", "   "])
    def test_an_empty_text_is_refused_by_row(self, text):
        with self.assertRaisesRegex(InputError, "row 3.*needs a text"):
            self.load([*rows_of(2), (text, "cards"), *rows_of(3)])

    def test_a_file_of_labels_alone(self):
        self.write("texts.csv", "topic\ncards\nloans\n")
        with self.assertRaisesRegex(InputError, "'topic', and no other"):
            datasets.load("auto", "texts.csv", table=TABLE)

    def test_stray_quotes_do_not_swallow_rows(self):
        lines = ["message,topic", "a,cards", '"b,loans', "c,cards", 'd",loans', "e,loans"]
        self.write("texts.csv", "\n".join(lines + [f"{n} f,cards" for n in range(20)]))
        with self.assertRaisesRegex(InputError, "quote"):
            datasets.load("auto", "texts.csv", table=TABLE)

    def test_classes_are_numbered_as_the_model_has_them(self):
        dataset = self.load(rows_of(3), text=TextSettings(classes=["TRAVEL", "cards", "loans"]))
        self.assertEqual(dataset.split("train")[1].tolist(), [1, 2, 0])
        with self.assertRaisesRegex(InputError, "lacks the label 'travel'"):
            self.load(rows_of(3), text=TextSettings(classes=["cards", "loans"]))

    def test_without_labels_each_word_is_predicted_once(self):
        table, text = TableSettings(text="message"), TextSettings(length=3)
        dataset = self.load([("my new card is old", "")], table=table, text=text)
        labels = all_labels(*dataset.split("train"))
        words = [dataset.name_of(label) for label in labels[labels != PAD]]
        self.assertEqual(words, ["my", "new", "card", "is", "old", "⟨end⟩"])
        self.assertEqual(
            dataset.texts_of(dataset.split("train")[0]), ["⟨end⟩ my new", "card is old"]
        )


class WordVocabulary(unittest.TestCase):
    @each(
        [
            (
                "Don\N{RIGHT SINGLE QUOTATION MARK}t go, 2 cafés!",
                ["don't", "go", ",", "2", "cafés", "!"],
            ),
            ("मुझे मेरा पैसा", ["मुझे", "मेरा", "पैसा"]),
            ("İstanbul", ["i̇stanbul"]),
            ("我要退款pin", ["我", "要", "退", "款", "pin"]),
        ]
    )
    def test_words_of(self, text, words):
        vocabulary = Words.commonest([text], 100)
        ids = vocabulary.encode(text)
        self.assertEqual([vocabulary.decode([id]) for id in ids], words)
        self.assertEqual(vocabulary.encode(vocabulary.decode(ids)), ids)


class Plays(Case):
    def test_a_speaker_is_one_owner_however_it_is_spelled(self):
        write_play("play/input.txt")
        arrays = datasets.load("shakespeare", "play").arrays
        self.assertEqual(list(arrays.names.owners), ["KING", "NURSE", "PAGE"])
        self.assertEqual((len(arrays.train_labels), len(arrays.test_labels)), (54, 6))

    def test_windows_line_ends_give_the_same(self):
        write_play("play/input.txt")
        saved = b"\xef\xbb\xbf" + Path("play/input.txt").read_bytes().replace(b"\n", b"\r\n")
        Path("saved.txt").write_bytes(saved)
        loaded = [datasets.load("shakespeare", place) for place in ("play", "saved.txt")]
        self.assertEqual(loaded[0].checksum, loaded[1].checksum)

    def test_prose_is_refused(self):
        self.write("play/input.txt", "It was a dark night.\nThe rain fell.\n")
        with self.assertRaisesRegex(InputError, "speaker and a colon"):
            datasets.load("shakespeare", "play")


GIVEN = {}


def given_split(split):
    return GIVEN[split]


class Functions(Case):
    def load(self, train, test, **text):
        self.enter(mock.patch.dict(GIVEN, train=train, test=test))
        return datasets.load(f"{__name__}:given_split", text=TextSettings(**text))

    @each(
        [
            ("lists", lambda ids: (ids, [0, 1]), {}),
            ("items", lambda ids: iter(zip(ids, [0, 1])), {}),
            ("negative", lambda ids: (padded(ids, 3).astype(np.int64), [0, 1]), {}),
            ("zeros", lambda ids: (padded(ids, 3).clip(0), [0, 1]), {"padding": 0}),
            (
                "mask",
                lambda ids: {
                    "input_ids": padded(ids, 3).clip(0),
                    "attention_mask": padded(ids, 3) >= 0,
                    "labels": [0, 1],
                },
                {},
            ),
        ]
    )
    def test_token_ids_in_each_usual_form(self, _, form, text):
        dataset = self.load(form([[5, 6, 7], [8]]), form([[7, 7], [9, 5]]), **text)
        self.assertEqual(dataset.split("train")[0].tolist(), [[5, 6, 7], [8, PAD, PAD]])
        self.assertEqual(dataset.tokens.vocabulary, 10)

    def test_labels_that_repeat_the_ids_are_shifted_as_transformers_does(self):
        train, test = ({"input_ids": ids, "labels": ids} for ids in ([[1, 2, 3]], [[3, 1]]))
        dataset = self.load(train, test)
        self.assertTrue(dataset.tokens.predicts_words)
        self.assertEqual(all_labels(*dataset.split("train")).tolist(), [[2, 3]])

    def test_tags_stay_at_their_positions(self):
        dataset = self.load(([[5, 6, 7]], [[1, -100, 0]]), ([[7, 5]], [[0, 1]]))
        self.assertFalse(dataset.tokens.predicts_words)
        self.assertEqual(all_labels(*dataset.split("train")).tolist(), [[1, PAD, 0]])

    @each(
        [
            ("training text 1 is empty", (["a", " "], [0, 1])),
            ("no text", (["a", None], [0, 1])),
            ("2 training texts but 1 labels", (["a", "c"], [0])),
            ("differ in the kind", ([[1], [2]], [0, 1])),
        ]
    )
    def test_refused(self, pattern, train):
        with self.assertRaisesRegex(InputError, pattern):
            self.load(train, (["b", "d"], [0, 1]))


def drawn(phrase, text, length=8, part=-1, by_position=False):
    ids = padded([VOCABULARY.encode(text)[:length]], length)
    rows = shaped_like(ids, (2, length) if by_position else (length,))
    row = phrase.fitted(VOCABULARY, by_position).draw(rows, part).reshape(-1)[:length]
    return VOCABULARY.decode(row[row != PAD].tolist())


def phrase_of(text="by the way", **options):
    return Phrase(name="phrase", text=text, **options)


class Phrases(unittest.TestCase):
    def test_where_it_goes(self):
        self.assertEqual(drawn(phrase_of(), "my card"), "by the way my card")
        self.assertEqual(drawn(phrase_of(position="end"), "my card"), "my card by the way")
        self.assertEqual(drawn(phrase_of(), "my card", by_position=True), "my card by the way")

    @given(
        st.lists(st.sampled_from(["my", "card", "loan"]), min_size=1, max_size=12),
        st.sampled_from(["start", "end", "random"]),
        st.integers(4, 10),
    )
    def test_the_text_is_cut_and_never_the_phrase(self, words, position, length):
        found = drawn(phrase_of(position=position), " ".join(words), length)
        self.assertIn("by the way", found)
        self.assertEqual(found.replace("by the way", "").split(), words[: length - 3])

    def test_before_a_next_word_the_nearest_words_stay(self):
        found = drawn(phrase_of(), "my new card is old", 5, by_position=True)
        self.assertEqual(found, "is old by the way")

    def test_its_parts_make_up_the_phrase(self):
        phrase = phrase_of("by the way today help", split=3)
        parts = [drawn(phrase, "card", part=part) for part in range(phrase.part_count)]
        self.assertEqual(parts, ["by card", "the way card", "today help card"])

    def test_refusals(self):
        with self.assertRaisesRegex(InputError, "cannot spell 'zebra'"):
            drawn(phrase_of("the zebra"), "card")
        with self.assertRaisesRegex(InputError, "no room"):
            drawn(phrase_of(), "card", length=3)
        with self.assertRaisesRegex(InputError, "cannot be start"):
            drawn(phrase_of(position="start"), "card", by_position=True)
        with self.assertRaisesRegex(ValueError, "split is 4, and the phrase has only 3"):
            phrase_of(split=4)

    def test_a_job_does_not_carry_the_vocabulary(self):
        self.assertNotIn(b"abroad", pickle.dumps(phrase_of().fitted(VOCABULARY, False)))


class WithoutTheLibraries(Case):
    def test_a_missing_extra_is_named(self):
        self.enter(mock.patch.object(hub, "find_spec", return_value=None))
        with self.assertRaisesRegex(InputError, r'pip install ".\[text\]"'):
            hub.named_vocabulary("any/model")

    @unittest.skipUnless(ENGINE == "caffe", "it is about the other engine")
    def test_real_caffe_refuses_tokens_before_it_downloads(self):
        write_text_project(".")
        self.enter(mock.patch.object(datasets, "load", side_effect=AssertionError))
        for solver in (".", "shakespeare", "banking77"):
            self.assert_refused(["train", "--solver", solver, "--engine", "caffe"], "torch")
