"""Subword tokenizers. The `tokenizers` library does the work, and only this package knows it."""

from jaxemb.text.subwords.controls import CONTROL_PIECES
from jaxemb.text.subwords.reading import TOKENIZER_FILES
from jaxemb.text.subwords.tokenizer import Pieces, Tokenizer

__all__ = ["CONTROL_PIECES", "TOKENIZER_FILES", "Pieces", "Tokenizer"]
