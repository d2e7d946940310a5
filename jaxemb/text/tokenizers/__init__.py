"""Subword tokenizers. The `tokenizers` library does the work, and only this package imports it.

A tokenizer says which its special tokens are. `batching/special_tokens.py` adds them to a text.
"""

from jaxemb.text.tokenizers.loading import TOKENIZER_FILES
from jaxemb.text.tokenizers.special_tokens_map import BERT_SPECIAL_TOKENS
from jaxemb.text.tokenizers.tokenizer import Pieces, Tokenizer

__all__ = ["BERT_SPECIAL_TOKENS", "TOKENIZER_FILES", "Pieces", "Tokenizer"]
