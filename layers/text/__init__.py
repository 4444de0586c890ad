"""Texts as rows of token ids: the vocabularies, the rows, and how a corpus becomes them."""
