"""ELMo's spelling of words as character ids."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Int

from jaxemb.errors import Caveats, InputError, warn_of

# The original's ids, plus one, so that 0 can mean "no word". Bytes take 1 to 256.
BEGIN_SENTENCE, END_SENTENCE, BEGIN_WORD, END_WORD, PAD = range(257, 262)
NUM_CHARACTERS = 261
WORD_LENGTH = 50


def utf8(word: str) -> bytes:
    return word.encode("utf-8", "surrogatepass")


def spell(words: Sequence[bytes], length: int = WORD_LENGTH) -> Int[np.ndarray, "words length"]:
    """Character ids for each word, which is cut to `length - 2` bytes."""
    room = length - 2
    sizes = np.fromiter((min(len(word), room) for word in words), np.int32, len(words))
    letters = np.array(words, f"S{room}").view(np.uint8).reshape(len(words), room)
    ids = np.full((len(words), length), PAD, np.int32)
    ids[:, 0] = BEGIN_WORD
    ids[:, 1:-1] = np.where(np.arange(room) < sizes[:, None], letters.astype(np.int32) + 1, PAD)
    ids[np.arange(len(words)), sizes + 1] = END_WORD
    return ids


def spell_boundaries(length: int = WORD_LENGTH) -> Int[np.ndarray, "2 length"]:
    """The two words that begin and end every sentence."""
    ids = spell([b"?", b"?"], length)
    ids[:, 1] = BEGIN_SENTENCE, END_SENTENCE
    return ids


def cut_words(words: Iterable[str], length: int) -> Caveats:
    """The words that do not fit `length` character ids, two of which mark a word's ends."""
    count = sum(uses for word, uses in Counter(words).items() if len(utf8(word)) > length - 2)
    return Caveats({f"word(s) are longer than {length - 2} bytes; only that many are read.": count})


def batch_to_ids(
    sentences: Sequence[Sequence[str]], word_length: int = WORD_LENGTH
) -> Int[np.ndarray, "batch words characters"]:
    """Spell word lists as the input of `Elmo`. Shorter sentences are padded with zeros."""
    if any(isinstance(sentence, str) for sentence in sentences):
        raise InputError('batch_to_ids takes lists of words, as in [["The", "bank"], ["Yes"]].')
    words = [word for sentence in sentences for word in sentence]
    warn_of(cut_words(words, word_length))
    lengths = np.array([len(sentence) for sentence in sentences], np.int32)
    ids = np.zeros((len(sentences), lengths.max(initial=0), word_length), np.int32)
    ids[np.arange(ids.shape[1]) < lengths[:, None]] = spell(list(map(utf8, words)), word_length)
    return ids
