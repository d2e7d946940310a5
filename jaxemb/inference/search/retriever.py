"""A model as it is used for search: with its prompts for queries and documents, and its measure."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jaxemb.checkpoint.sentence_modules import Matrix
from jaxemb.errors import ModelError
from jaxemb.formats.texts import Input
from jaxemb.inference.model import Model
from jaxemb.inference.search.top_k import Document, Hit, top_k
from jaxemb.inference.sentence_vectors import SentenceEmbedder, SentenceOptions, modules_of
from jaxemb.progress import Progress

Strings = Iterable[str]


class Retriever:
    def __init__(self, model: Model):
        modules = modules_of(model.stored)
        if modules.similarity not in (None, "cosine", "dot", "dot_product"):
            raise ModelError(
                f"This model's vectors are meant for the {modules.similarity} distance, and jaxemb"
                " searches by cosine or dot product."
            )
        self.by_cosine = modules.similarity in (None, "cosine")
        self._for_queries, self._for_documents = (
            SentenceEmbedder(model.runner, SentenceOptions(prompt=modules.prompt_name(role)))
            for role in ("query", "document")
        )
        self.dim = self._for_documents.dim

    def embed_queries(self, texts: Sequence[str]) -> Matrix:
        vectors = [each.vector for each in _embed(self._for_queries, texts, len(texts))]
        return np.array(vectors, np.float32).reshape(-1, self.dim)

    def embed_documents(self, texts: Strings, total: int | None) -> Iterator[Document]:
        """A blank text keeps its line, and is never found."""
        embedded = _embed(self._for_documents, texts, total)
        return (each for each in embedded if each.text and each.text.strip())

    def search(self, queries: Matrix, documents: Iterable[Document], k: int) -> list[list[Hit]]:
        return top_k(queries, documents, k, self.by_cosine)


def _embed(embedder: SentenceEmbedder, texts: Strings, total: int | None) -> Iterator[Document]:
    with Progress("Embedding", total, show=total is None or total > 1000) as progress:
        for chunk in embedder.embed(map(Input, texts)):
            progress.advance(len(chunk))
            yield from (Document(each.line, each.words[0], each.vectors[0]) for each in chunk)
