"""Control pieces: those that stand for padding, unknown text, a mask, and the ends of a text."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import tokenizers
from tokenizers import models, processors

# Each role's key in tokenizer_config.json, and the usual names of its piece.
USUAL_NAMES = {
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>", "<|endoftext|>"),
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "mask_token": ("[MASK]", "<mask>"),
}
BERT_SPECIAL_TOKENS = tuple(names[0] for names in USUAL_NAMES.values())
# All the roles, in the order in which transformers numbers pieces that a vocabulary lacks.
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
Roles = Mapping[str, str]
"""The name of the piece for each role that has one."""


class Parts(NamedTuple):
    """What a `Tokenizer` is made of."""

    backend: tokenizers.Tokenizer
    roles: Roles
    splits_special: bool = False
    """Whether the special tokens that have no role are read as ordinary text too."""
    pair_types: bool = True
    """Whether the second text of a pair has a token type of its own."""


class PostProcessor(NamedTuple):
    """The ids that go around a text, and between the two texts of a pair."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_type: int
    summary_type: int = 0
    """If the marker that sums up a text is the last of `after`, the token type that it has."""

    @classmethod
    def of(cls, backend: tokenizers.Tokenizer) -> "PostProcessor":
        """Found by trial, since a post-processor can be written in several ways."""
        text = 2**31  # an id that no marker has
        trial = tokenizers.Tokenizer(models.WordLevel({"text": text}, "text"))
        if backend.post_processor is not None:
            trial.post_processor = backend.post_processor
        alone, pair = trial.encode("text").ids, trial.encode("text", "text")
        first, second = (place for place, index in enumerate(pair.ids) if index == text)
        before, after = alone[: alone.index(text)], alone[alone.index(text) + 1 :]
        if before and after and len(pair) == 2:  # its author gave no template for pairs
            return cls(before, after, after, 1)
        summary_type = pair.type_ids[-1] if not before and len(after) == 2 else 0
        summary_type = summary_type if summary_type > pair.type_ids[second] else 0
        return cls(before, pair.ids[first + 1 : second], after, pair.type_ids[second], summary_type)

    def apply(self, backend: tokenizers.Tokenizer) -> None:
        markers = {f"marker{index}": index for index in (*self.before, *self.between, *self.after)}
        before, between, after = ([f"marker{index}" for index in part] for part in self[:3])
        summary = [f"{after.pop()}:{self.summary_type}"] if self.summary_type else []
        second = (f"{item}:{self.second_type}" for item in ("$B", *after))
        backend.post_processor = processors.TemplateProcessing(
            single=[*before, "$A", *after, *summary],
            pair=[*before, "$A", *between, *second, *summary],
            special_tokens=[
                {"id": key, "ids": [index], "tokens": [backend.id_to_token(index)]}
                for key, index in markers.items()
            ],
        )


def marker(backend: tokenizers.Tokenizer, name: str) -> tuple[str, int]:
    """A piece as the library's post-processors take it."""
    if (index := backend.token_to_id(name)) is None:
        raise ValueError(f"it lacks the piece {name}")
    return name, index


def add_bert_markers(backend: tokenizers.Tokenizer, roles: Roles) -> None:
    end, start = (marker(backend, roles[role]) for role in ("sep_token", "cls_token"))
    backend.post_processor = processors.BertProcessing(end, start)


def add_xlnet_markers(backend: tokenizers.Tokenizer, roles: Roles) -> None:
    """`A <sep> B <sep> <cls>`."""
    end, summary = (marker(backend, roles[role])[1] for role in ("sep_token", "cls_token"))
    PostProcessor([], [end], [end, summary], second_type=1, summary_type=2).apply(backend)


def choose_name(role: str, wanted: Roles, known: Collection[str]) -> str:
    """The wanted name if it is known, or else a usual one that is, or else the first of them."""
    names = [*filter(None, [wanted.get(role)]), *USUAL_NAMES.get(role, ())]
    return next(itertools.chain((name for name in names if name in known), names))


def with_control_pieces(pieces: Sequence[str], wanted: Roles) -> tuple[list[str], dict[str, str]]:
    """The pieces, followed by any control pieces that they lack, and the piece for each role."""
    known = set(pieces)
    roles = {role: choose_name(role, wanted, known) for role in USUAL_NAMES}
    return [*pieces, *(name for name in roles.values() if name not in known)], roles
