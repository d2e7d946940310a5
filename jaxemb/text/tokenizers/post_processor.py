"""Reading and writing the post-processor of a tokenizer.json, which says where [CLS] and [SEP] go.

jaxemb runs no post-processor on a text: `batching/special_tokens.py` adds the special tokens.
"""

from typing import NamedTuple, Self

from tokenizers import Tokenizer, models, processors

from jaxemb.text.tokenizers.special_tokens_map import SpecialTokensMap

_TEXT_ID = 2**31  # No special token has this id.


class PostProcessor(NamedTuple):
    """The ids that go around a text, and between the two texts of a pair."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_type: int
    cls_type: int = 0
    """If the class token is the last of `after`, as in XLNet, its token type."""

    @classmethod
    def of(cls, backend: Tokenizer) -> Self:
        """A post-processor can be written in several ways, so this runs it on a one-token text."""
        probe = Tokenizer(models.WordLevel({"text": _TEXT_ID}, "text"))
        if backend.post_processor is not None:
            probe.post_processor = backend.post_processor
        single = probe.encode("text").ids
        before = single[: single.index(_TEXT_ID)]
        after = single[len(before) + 1 :]

        pair = probe.encode("text", "text")
        if before and after and len(pair) == 2:  # Its author gave no template for pairs.
            return cls(before, after, after, second_type=1)
        first, second = (index for index, token in enumerate(pair.ids) if token == _TEXT_ID)
        second_type = pair.type_ids[second]
        ends_with_cls = not before and len(after) == 2 and pair.type_ids[-1] > second_type
        cls_type = pair.type_ids[-1] if ends_with_cls else 0
        return cls(before, pair.ids[first + 1 : second], after, second_type, cls_type)

    def set_on(self, backend: Tokenizer) -> None:
        # A token's own text might be misread in a template. Stored files have these keys.
        keys = {token: f"marker{token}" for token in (*self.before, *self.between, *self.after)}
        before = [keys[token] for token in self.before]
        between = [keys[token] for token in self.between]
        after = [keys[token] for token in self.after]
        last = [f"{after.pop()}:{self.cls_type}"] if self.cls_type else []
        second = [f"{key}:{self.second_type}" for key in ("$B", *after)]
        backend.post_processor = processors.TemplateProcessing(
            single=[*before, "$A", *after, *last],
            pair=[*before, "$A", *between, *second, *last],
            special_tokens=[
                {"id": key, "ids": [token], "tokens": [backend.id_to_token(token)]}
                for token, key in keys.items()
            ],
        )

    def wraps_in_cls_and_sep(self, backend: Tokenizer, special: SpecialTokensMap) -> bool:
        if "cls_token" not in special or "sep_token" not in special:
            return False
        cls_id = backend.token_to_id(special["cls_token"])
        sep_id = backend.token_to_id(special["sep_token"])
        return self.before == [cls_id] and self.after == [sep_id]


def token_id(backend: Tokenizer, token: str) -> int:
    index = backend.token_to_id(token)
    if index is None:
        raise ValueError(f"it lacks the piece {token}")
    return index


def sep_and_cls(backend: Tokenizer, special: SpecialTokensMap) -> list[tuple[str, int]]:
    """Each with its id, as the library's post-processors take them."""
    tokens = special["sep_token"], special["cls_token"]
    return [(token, token_id(backend, token)) for token in tokens]


def set_bert_processor(backend: Tokenizer, special: SpecialTokensMap) -> None:
    backend.post_processor = processors.BertProcessing(*sep_and_cls(backend, special))


def set_xlnet_processor(backend: Tokenizer, special: SpecialTokensMap) -> None:
    (_, sep_id), (_, cls_id) = sep_and_cls(backend, special)
    PostProcessor([], [sep_id], [sep_id, cls_id], second_type=1, cls_type=2).set_on(backend)
