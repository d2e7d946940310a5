"""Building the tokenizers of the vocabularies that jaxemb trains, and of bare lists of pieces."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from jaxemb.text.tokenizers.post_processor import set_bert_processor
from jaxemb.text.tokenizers.special_tokens_map import (
    BERT_SPECIAL_TOKENS,
    SpecialTokensMap,
    TokenizerSpec,
    complete_vocabulary,
)
from jaxemb.text.words import valid_unicode

LEAST_BYTE_BPE_SIZE = len(BERT_SPECIAL_TOKENS) + 256
MAX_TRAINING_CHARACTERS = 1 << 13

Merge = tuple[str, str]


class SentencePieces(NamedTuple):
    """The content of a sentencepiece model, under that library's names."""

    pieces: list[str]
    scores: list[float]
    merges: list[Merge] | None
    """None for a unigram model."""
    unk_id: int
    precompiled_charsmap: bytes
    add_dummy_prefix: bool
    byte_fallback: bool
    control_symbols: list[str]


def is_uncased(pieces: Sequence[str]) -> bool:
    return all(piece.islower() for piece in pieces if piece.isascii() and piece.isalpha())


def wordpiece(
    pieces: Sequence[str], lowercase: bool | None, strip_accents: bool | None
) -> TokenizerSpec:
    """BERT's tokenizer over the lines of a vocab.txt.

    Unless told, it lower-cases if no piece has a capital, and strips accents if it
    lower-cases. Special tokens that the list lacks are added at its end.
    """
    pieces, special = complete_vocabulary(pieces, {})
    lowercase = is_uncased(pieces) if lowercase is None else lowercase
    backend = Tokenizer(models.WordPiece(numbered(pieces), unk_token=special["unk_token"]))
    backend.normalizer = normalizers.BertNormalizer(True, True, strip_accents, lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return _finish(backend, special)


def bpe(
    pieces: Sequence[str], merges: list[Merge], lowercase: bool, strip_accents: bool
) -> TokenizerSpec:
    """Merges within BERT's words, with no prefix or suffix for where a word begins or ends."""
    pieces, special = complete_vocabulary(pieces, {})
    backend = Tokenizer(models.BPE(numbered(pieces), merges, unk_token=special["unk_token"]))
    backend.normalizer = normalizers.BertNormalizer(True, True, strip_accents, lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return _finish(backend, special)


def train_byte_bpe(
    texts: Iterable[str], size: int, lowercase: bool, strip_accents: bool
) -> TokenizerSpec:
    """GPT-2's merges of bytes, which read any text and keep its white space."""
    backend = Tokenizer(models.BPE())
    if lowercase or strip_accents:
        backend.normalizer = _case_and_accents(lowercase, strip_accents)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=list(BERT_SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(map(valid_unicode, training_slices(texts)), trainer)
    _, special = complete_vocabulary(BERT_SPECIAL_TOKENS, {})
    return _finish(backend, special)


def training_slices(texts: Iterable[str]) -> Iterator[str]:
    """BPE takes time with the square of a word's length, and sentencepiece skips a long text."""
    for text in texts:
        for start in range(0, len(text), MAX_TRAINING_CHARACTERS):
            yield text[start : start + MAX_TRAINING_CHARACTERS]


def sentencepiece(model: SentencePieces, lowercase: bool, strip_accents: bool) -> TokenizerSpec:
    """Tokenizes as sentencepiece does, but with offsets, and in a form that transformers reads."""
    pieces, special = complete_vocabulary(model.pieces, {"unk_token": model.pieces[model.unk_id]})
    if model.merges is None:
        scores = model.scores + [0.0] * (len(pieces) - len(model.scores))
        entries = list(zip(pieces, scores, strict=True))
        backend = Tokenizer(models.Unigram(entries, model.unk_id, model.byte_fallback))
    else:
        backend = Tokenizer(models.BPE(numbered(pieces), model.merges, fuse_unk=True))
        backend.model.unk_token = special["unk_token"]
        backend.model.byte_fallback = model.byte_fallback

    steps = [_case_and_accents(lowercase, strip_accents)]
    if model.precompiled_charsmap:
        steps.append(normalizers.Precompiled(model.precompiled_charsmap))
    backend.normalizer = normalizers.Sequence(steps)
    scheme = "always" if model.add_dummy_prefix else "never"
    splitting = [pre_tokenizers.WhitespaceSplit()] if model.add_dummy_prefix else []
    metaspace = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splitting, metaspace])
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return _finish(backend, special)


def _finish(backend: Tokenizer, special: SpecialTokensMap) -> TokenizerSpec:
    set_bert_processor(backend, special)
    backend.add_special_tokens(list(special.values()))
    return TokenizerSpec(backend, special)


def _case_and_accents(lowercase: bool, strip_accents: bool) -> normalizers.Normalizer:
    steps: list[normalizers.Normalizer] = []
    if strip_accents:
        steps += [normalizers.NFD(), normalizers.StripAccents(), normalizers.NFC()]
    if lowercase:
        steps.append(normalizers.Lowercase())
    return normalizers.Sequence(steps)


def fold(text: str, lowercase: bool, strip_accents: bool) -> str:
    """What `sentencepiece` does to text before the model's own normalization."""
    return _case_and_accents(lowercase, strip_accents).normalize_str(valid_unicode(text))


def numbered(pieces: Sequence[str]) -> dict[str, int]:
    return {piece: index for index, piece in enumerate(pieces)}
