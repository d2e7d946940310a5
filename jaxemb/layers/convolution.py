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


class Convolution(flax.struct.PyTreeNode):
    """Plain arrays and not a module, since it runs inside the scan for just one of the layers."""

    kernel: Float[Array, "size width width"]
    bias: Float[Array, "width"]
    norm_scale: Float[Array, "width"]
    norm_bias: Float[Array, "width"]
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
            x = output + ACTIVATIONS[self.activation](self._convolve(embeddings, segment_ids))
            x = nn.standardize(x, variance=x.var(axis=-1, keepdims=True), epsilon=self.norm_epsilon)
            return (x * self.norm_scale + self.norm_bias).astype(output.dtype)

        return jax.lax.cond(layer == 0, join, lambda: output)

    def _convolve(self, x: States, segment_ids: Array) -> States:
        """Past the ends of its own segment, a piece sees zeros."""
        size, length = len(self.kernel), x.shape[1]
        ends = (0, 0), (size // 2, size // 2)
        x, others = (
            jnp.pad(x, (*ends, (0, 0))).astype(self.kernel.dtype),
            jnp.pad(segment_ids, ends),
        )
        near = [
            jnp.where(
                (others[:, at : at + length] == segment_ids)[..., None], x[:, at : at + length], 0
            )
            for at in range(size)
        ]
        return einsum("kbli,kio->blo", jnp.stack(near), self.kernel) + self.bias


class _Norm(nn.Module):
    @nn.compact
    def __call__(self, width: int) -> tuple[Array, Array]:
        scale = self.param("scale", nn.initializers.ones, (width,))
        return scale, self.param("bias", nn.initializers.zeros, (width,))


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
        norm = _Norm(name="norm")(self.width)
        return Convolution(
            kernel.astype(self.dtype), bias, *norm, self.activation, self.norm_epsilon
        )
