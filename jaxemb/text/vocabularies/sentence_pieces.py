"""Training, reading and sampling from sentencepiece models."""

import io
import re
from collections.abc import Iterable

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from jaxemb.errors import ConfigError, InputError, ModelError, first_line
from jaxemb.text.tokenizers import BERT_SPECIAL_TOKENS, Tokenizer, builders
from jaxemb.text.tokenizers.builders import Merge, SentencePieces
from jaxemb.text.vocabularies.merges import too_small

_MAX_SENTENCES = 2_000_000  # A larger corpus is sampled, with a fixed seed.


def train(sentences: Iterable[str], size: int, is_bpe: bool) -> bytes:
    pad, unknown, start, end, mask = BERT_SPECIAL_TOKENS
    model = io.BytesIO()
    sentencepiece.set_random_generator_seed(0)
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=builders.training_slices(sentences),
            model_writer=model,
            model_type="bpe" if is_bpe else "unigram",
            vocab_size=size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            input_sentence_size=_MAX_SENTENCES,
            max_sentence_length=4 * builders.MAX_TRAINING_CHARACTERS,  # in bytes
            pad_id=0,
            unk_id=1,
            bos_id=2,
            eos_id=3,
            pad_piece=pad,
            unk_piece=unknown,
            bos_piece=start,
            eos_piece=end,
            control_symbols=[mask],
            num_threads=8,  # It is fixed, since the number changes the order of sums.
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if least := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            raise too_small(size, int(least[1])) from None
        raise ConfigError(f"sentencepiece cannot train on this: {first_line(error)}.") from None
    return model.getvalue()


def to_tokenizer(
    model: bytes, source: str, lowercase: bool | None, strip_accents: bool | None
) -> Tokenizer:
    content = parse(model, source)
    return Tokenizer(builders.sentencepiece(content, bool(lowercase), bool(strip_accents)))


def parse(model: bytes, source: str) -> SentencePieces:
    try:
        unknown = sentencepiece.SentencePieceProcessor(model_proto=model).unk_id()
    except (RuntimeError, OSError, ValueError):
        raise ModelError(f"{source} is not a sentencepiece model, or is damaged.") from None
    stored = ModelProto.FromString(model)
    trainer, normalizer = stored.trainer_spec, stored.normalizer_spec
    if not model or trainer.model_type not in (trainer.UNIGRAM, trainer.BPE):
        raise ModelError(f"{source}: only unigram and BPE sentencepiece models are supported.")
    pieces = [entry.piece for entry in stored.pieces]
    ordinary = {entry.piece: entry.score for entry in stored.pieces if entry.type == entry.NORMAL}
    return SentencePieces(
        pieces,
        [entry.score for entry in stored.pieces],
        _merges(ordinary) if trainer.model_type == trainer.BPE else None,
        unknown,
        normalizer.precompiled_charsmap,
        normalizer.add_dummy_prefix,
        trainer.byte_fallback,
        [entry.piece for entry in stored.pieces if entry.type == entry.CONTROL],
    )


def _merges(scores: dict[str, float]) -> list[Merge]:
    """sentencepiece keeps no merges: it joins any two pieces that make one, best first."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]


class Segmenter:
    """Other ways to segment a text than the best: sampled ones, and the n best."""

    def __init__(self, model: bytes, seed: int):
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        trainer = ModelProto.FromString(model).trainer_spec
        self._is_bpe = trainer.model_type == trainer.BPE
        sentencepiece.set_random_generator_seed(seed)

    def sample(self, text: str, alpha: float) -> list[str]:
        """For unigram, a lower `alpha` gives more variety. For BPE it is the dropout of merges."""
        if not 0 < alpha <= 1:
            raise InputError(f"The sampling parameter must be above 0 and at most 1, not {alpha}.")
        ids = self._processor.encode(text, enable_sampling=True, alpha=alpha, nbest_size=-1)
        return self._processor.id_to_piece(ids)

    def best(self, text: str, count: int) -> list[list[str]]:
        if self._is_bpe or not 1 <= count <= 512:
            raise InputError("An n-best list needs a unigram model, and a length from 1 to 512.")
        found = self._processor.nbest_encode(text, nbest_size=count)
        return [self._processor.id_to_piece(ids) for ids in found]
