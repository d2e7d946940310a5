"""From the texts of a batch to items for packing. An item's positions are those that are pooled."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxemb.batching.preprocessor import SubwordPreprocessor
from jaxemb.batching.special_tokens import TokenIds, add_special_tokens
from jaxemb.checkpoint.sentence_modules import Role, SentenceModules
from jaxemb.errors import Caveats
from jaxemb.formats.readers.pairs.use_pairs import WordUse
from jaxemb.formats.texts import Input
from jaxemb.inference.sentence_vectors import encode
from jaxemb.models.model_config import NO_LIMIT
from jaxemb.tasks.items import Item
from jaxemb.text.alignment import overlapping

CUT = "cut"
"""The `notes` of an item whose text was too long."""
_SHORTEST_TO_MASK = 30  # In characters. A shorter text might lose its meaning.


class ItemMaker:
    """Texts are read as `embed_sentences` and `embed_spans` will read them."""

    def __init__(self, preprocessor: SubwordPreprocessor, modules: SentenceModules):
        self._preprocessor, self._template = preprocessor, preprocessor.template
        self._modules = dataclasses.replace(modules, max_length=NO_LIMIT)
        self._room = self._template.room(modules.max_length)

    def sentences(self, texts: Sequence[str], role: Role | None) -> list[Item]:
        ids, skipped = self._tokenize(texts, self._prompt(role))
        return [self._item(own, skipped) for own in ids]

    def with_masks(self, texts: Sequence[str], draws: np.ndarray, size: int) -> list[Item]:
        """One mask token takes the place of `size` characters, which start where a draw says."""
        starts = [int(draw * (len(text) - size)) for text, draw in zip(texts, draws, strict=True)]
        cuts = list(zip(texts, starts, strict=True))
        lefts, skipped = self._tokenize([text[:at] for text, at in cuts], self._prompt(None))
        rights, _ = self._tokenize([text[at + size :] for text, at in cuts], "")
        items = self.sentences(texts, None)
        for index, text in enumerate(texts):
            if size and len(text) >= max(_SHORTEST_TO_MASK, 2 * size):
                parts = lefts[index], [self._preprocessor.tokenizer.mask], rights[index]
                items[index] = self._item(np.concatenate(parts), skipped)
        return items

    def _prompt(self, role: Role | None) -> str:
        """With no role, the default one."""
        name = self._modules.prompt_name(role) if role else self._modules.default_prompt
        return self._modules.prompts[name] if name else ""

    def _tokenize(self, texts: Sequence[str], prompt: str) -> tuple[list[TokenIds], int]:
        """Each text's ids without special tokens, and how many tokens the pooling leaves out."""
        segments, skipped = encode(self._preprocessor, self._modules, texts, prompt, Caveats())
        own_tokens = slice(len(self._template.before), -len(self._template.after) or None)
        no_tokens = np.empty(0, np.int32)
        return [own[0].tokens[own_tokens] if own else no_tokens for own in segments], skipped

    def _item(self, ids: TokenIds, skipped: int) -> Item:
        segment = add_special_tokens(self._template, ids[: self._room])
        pooled = np.arange(skipped, len(segment.tokens))
        return Item([segment], pooled, notes=CUT if len(ids) > self._room else None)

    def uses(self, uses: Sequence[WordUse]) -> list[Item]:
        """Of a long text, the model reads the window around the word."""
        preprocessor = self._preprocessor
        encodings = preprocessor.encode([Input(use.text) for use in uses], Caveats())
        items = []
        for use, encoding in zip(uses, encodings, strict=True):
            ((first, end),) = overlapping(encoding.spans, [use.span])
            spare = max(len(encoding.ids) - self._room, 0)
            start = np.clip((first + end - self._room) // 2, 0, spare)
            window = encoding.ids[start : start + self._room]
            segment = add_special_tokens(preprocessor.template, window)
            own = np.arange(max(first - start, 0), min(end - start, len(window)))
            items.append(Item([segment], preprocessor.offset + own, notes=CUT if spare else None))
        return items
