"""Subword tokenizers. The `tokenizers` library does the work, and only this package knows it."""

from jaxemb.text.tokenizers.loading import TOKENIZER_FILES
from jaxemb.text.tokenizers.special_tokens_map import BERT_SPECIAL_TOKENS
from jaxemb.text.tokenizers.tokenizer import Pieces, Tokenizer

__all__ = ["BERT_SPECIAL_TOKENS", "TOKENIZER_FILES", "Pieces", "Tokenizer"]
