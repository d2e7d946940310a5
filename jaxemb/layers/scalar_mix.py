"""A learned weighted sum of a model's layers."""

import flax.linen as nn
from jaxtyping import Array, Float

from jaxemb.layers.dense import einsum


class ScalarMix(nn.Module):
    """`gamma * sum(softmax(weights)[k] * layers[k])`, starting as the plain mean.

    `normalize` standardises each token's vector in each layer first. The original took those
    statistics over the whole batch, which made a sentence's result depend on its neighbours.
    """

    normalize: bool = False

    @nn.compact
    def __call__(self, layers: Float[Array, "layers ... width"]) -> Float[Array, "... width"]:
        weights = self.param("weights", nn.initializers.zeros, (len(layers),))
        gamma = self.param("gamma", nn.initializers.ones, ())
        if self.normalize:
            layers = nn.standardize(layers, epsilon=1e-12)
        return gamma * einsum("k,k...->...", nn.softmax(weights), layers)
