"""Reading just the vocabulary of whatever a user names. No JAX."""

from jaxemb.checkpoint import loaded
from jaxemb.checkpoint.huggingface import hub
from jaxemb.errors import ModelError
from jaxemb.formats.decoding import read_text
from jaxemb.formats.manifests import read_files
from jaxemb.storage.paths import Name, locate
from jaxemb.storage.writing import check_uploaded
from jaxemb.text.tokenizers import Tokenizer
from jaxemb.text.tokenizers.builders import SentencePieces
from jaxemb.text.tokenizers.loading import PUBLISHED_FILES, read_published
from jaxemb.text.vocabularies.vocabulary import Vocabulary
from jaxemb.text.vocabularies.word_level import TARGET_FILE, WordVocabulary


def read_vocabulary(
    name: str, lowercase: bool | None = None, strip_accents: bool | None = None
) -> Vocabulary:
    """From a vocab.txt, a tokenizer.json, a sentencepiece model, a folder, or any model."""

    def tokenizer_from(files: dict[str, str]) -> Tokenizer:
        return Tokenizer(
            read_published(files, name, lowercase=lowercase, strip_accents=strip_accents)
        )

    if in_memory := loaded.find(name):
        vocabulary = in_memory.vocabulary
        if not vocabulary:
            raise ModelError("This model has no vocabulary: it reads any word by its characters.")
        if isinstance(vocabulary, Tokenizer) and (lowercase, strip_accents) != (None, None):
            return tokenizer_from(vocabulary.files())
        return vocabulary
    path = locate(name)
    if not path.exists():
        path = locate(hub.fetch(name, weights=False))
    check_uploaded(path)
    if path.suffix == ".model" and not path.is_dir():
        from jaxemb.text.vocabularies import sentence_pieces

        return sentence_pieces.to_tokenizer(path.read_bytes(), name, lowercase, strip_accents)
    if not path.is_dir():
        usual_name = "tokenizer.json" if path.suffix == ".json" else "vocab.txt"
        return tokenizer_from({usual_name: read_text(path)})
    files = read_files(path, ["vocab.txt", TARGET_FILE])
    if WordVocabulary.recognizes(files.get("vocab.txt", "")):
        return WordVocabulary.from_files(files, name)
    return read_tokenizer(path, name, lowercase, strip_accents)


def read_tokenizer(
    folder: Name, source: str, lowercase: bool | None = None, strip_accents: bool | None = None
) -> Tokenizer:
    """The tokenizer of a Hugging Face folder."""

    def open_model(name: str) -> SentencePieces | None:
        from jaxemb.text.vocabularies import sentence_pieces

        path = locate(folder) / name
        return sentence_pieces.parse(path.read_bytes(), str(path)) if path.exists() else None

    files = read_files(folder, PUBLISHED_FILES)
    return Tokenizer(read_published(files, source, open_model, lowercase, strip_accents))
