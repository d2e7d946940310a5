"""Reading just the vocabulary of whatever a user names. No JAX."""

from jaxemb.checkpoint import hub
from jaxemb.formats.decoding import read_text
from jaxemb.formats.manifests import read_files
from jaxemb.storage.paths import locate
from jaxemb.storage.writing import check_uploaded
from jaxemb.text.subwords import TOKENIZER_FILES, Tokenizer
from jaxemb.text.vocabulary import Vocabulary, WordVocabulary


def read_vocabulary(
    name: str, lowercase: bool | None = None, strip_accents: bool | None = None
) -> Vocabulary:
    """From a vocab.txt, a tokenizer.json, a sentencepiece model, a folder, or the hub."""
    path = locate(name)
    if not path.exists():
        path = locate(hub.fetch(name, weights=False))
    check_uploaded(path)
    if path.suffix == ".model" and not path.is_dir():
        from jaxemb.text import sentence_pieces

        return sentence_pieces.to_tokenizer(path.read_bytes(), name, lowercase, strip_accents)
    if path.is_dir():
        files = read_files(path, TOKENIZER_FILES)
    else:
        files = {"tokenizer.json" if path.suffix == ".json" else "vocab.txt": read_text(path)}
    markers = "".join(f"{marker}\n" for marker in WordVocabulary.MARKERS)
    if path.is_dir() and files.get("vocab.txt", "").startswith(markers):
        return WordVocabulary.from_files(files, name)
    return Tokenizer.from_files(files, name, lowercase, strip_accents)
