"""A scikit-learn transformer, for pipelines and grid searches. It needs the analysis extra."""

from typing import Any, Self, cast

import numpy as np

from jaxemb.errors import ConfigError, InputError, needs_extra
from jaxemb.formats.embeddings import unit_length
from jaxemb.formats.inputs import Texts, is_lone
from jaxemb.formats.memory import is_a
from jaxemb.inference.model import ModelSource, as_model
from jaxemb.inference.options import Pooling

with needs_extra("analysis"):
    from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.utils.validation import check_is_fitted


class TextVectorizer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A vector for each text. `fit` learns nothing: it only opens the model.

    By default the vectors are those of `Model.embed_sentences`, as are `normalize` and `prompt`.
    With `layer` or `pooling` they are those of `Model.embed`, and a blank text's is zero.
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        layer: int | None = None,
        pooling: Pooling | None = None,
        normalize: bool | None = None,
        prompt: str | None = None,
    ):
        self.model = model
        self.layer = layer
        self.pooling = pooling
        self.normalize = normalize
        self.prompt = prompt

    def fit(self, texts: Texts, y: object = None) -> Self:
        self.model_ = as_model(self.model)
        self._n_features_out = self._embed([]).shape[1]  # This checks the options too.
        return self

    def transform(self, texts: Texts) -> np.ndarray:
        check_is_fitted(self)
        if is_lone(texts):
            raise InputError("Give a list or a column of texts, and not a lone one.")
        if isinstance(texts, np.ndarray) and texts.shape[1:] == (1,):  # as ColumnTransformer gives
            texts = texts[:, 0]
        if is_a(texts, "pandas", "DataFrame") and cast(Any, texts).shape[1] > 1:
            raise InputError(
                "Give just the column of texts, or choose it with a ColumnTransformer."
            )
        return self._embed(texts)

    def _embed(self, texts: Texts) -> np.ndarray:
        model = self.model_
        if self.layer is None and self.pooling is None:
            return model.embed_sentences(texts, normalize=self.normalize, prompt=self.prompt)
        if self.prompt:
            raise ConfigError(
                "A prompt is for the model's own vector. Leave out layer and pooling."
            )
        pooling = self.pooling or "mean"
        results = model.stream(texts, layer=self.layer, pooling=pooling, unit="sentence")
        # A text has one row, or none if it is blank.
        vectors = np.reshape([each.vectors.sum(axis=0) for each in results], (-1, model.dim))
        return unit_length(vectors) if self.normalize else vectors

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array = True, False
        return tags
