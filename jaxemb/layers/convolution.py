"""DeBERTa-v2's convolution of the embeddings, which is added to its first layer's output."""

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxemb.layers.basic import ACTIVATIONS, bert_init
from jaxemb.layers.dense import einsum

States = Float[Array, "batch length width"]


def neighbours(x: States, segment_ids: Int[Array, "batch length"], size: int) -> list[States]:
    """`x` shifted by each offset in a centred window, with zeros outside a token's own segment."""
    margins = (0, 0), (size // 2, size // 2)
    padded = jnp.pad(x, (*margins, (0, 0)))
    padded_ids = jnp.pad(segment_ids, margins)
    shifted = []
    for offset in range(size):
        window = slice(offset, offset + x.shape[1])
        is_own_segment = padded_ids[:, window] == segment_ids
        shifted.append(jnp.where(is_own_segment[..., None], padded[:, window], 0))
    return shifted


class Convolution(flax.struct.PyTreeNode):
    """Plain arrays and not a module, since it runs inside the scan for just one of the layers."""

    kernel: Float[Array, "size width width"]
    bias: Float[Array, "width"]
    norm: dict[str, Float[Array, "width"]]
    activation: str = flax.struct.field(pytree_node=False)
    norm_epsilon: float = flax.struct.field(pytree_node=False)

    def join_first_layer(
        self,
        output: States,
        embeddings: States,
        segment_ids: Int[Array, "batch length"],
        layer: Array,
    ) -> States:
        def join() -> States:
            x = embeddings.astype(self.kernel.dtype)
            windows = neighbours(x, segment_ids, len(self.kernel))
            convolved = einsum("kbli,kio->blo", jnp.stack(windows), self.kernel) + self.bias
            x = output + ACTIVATIONS[self.activation](convolved)
            x = nn.standardize(x, variance=x.var(axis=-1, keepdims=True), epsilon=self.norm_epsilon)
            return (x * self.norm["scale"] + self.norm["bias"]).astype(output.dtype)

        return jax.lax.cond(layer == 0, join, lambda: output)


class ConvolutionWeights(nn.Module):
    size: int
    width: int
    activation: str
    norm_epsilon: float
    dtype: DTypeLike

    @nn.compact
    def __call__(self) -> Convolution:
        kernel = self.param("kernel", bert_init, (self.size, self.width, self.width))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        identity = {"scale": jnp.ones(self.width), "bias": jnp.zeros(self.width)}
        norm = self.param("norm", lambda _: identity)
        return Convolution(
            kernel.astype(self.dtype), bias, norm, self.activation, self.norm_epsilon
        )
