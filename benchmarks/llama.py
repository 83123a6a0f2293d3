"""One Llama, written in JAX and imported from Hugging Face. Both take the weights under PyTorch's names."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

import hlocall


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The fields have the names that `transformers.LlamaConfig` gives them."""

    hidden_size: int = 512
    intermediate_size: int = 1408
    num_attention_heads: int = 8
    num_key_value_heads: int = 2
    num_hidden_layers: int = 4
    vocab_size: int = 8192

    def weights(self, dtype):
        width, inner = self.hidden_size, self.intermediate_size
        narrow = width // self.num_attention_heads * self.num_key_value_heads
        layer = {f"{name}_layernorm": [width] for name in ("input", "post_attention")}
        layer |= {f"self_attn.{name}_proj": [narrow if name in "kv" else width, width] for name in "qkvo"}
        layer |= {"mlp.gate_proj": [inner, width], "mlp.up_proj": [inner, width], "mlp.down_proj": [width, inner]}
        shapes = {f"model.layers.{i}.{name}": x for i in range(self.num_hidden_layers) for name, x in layer.items()}
        shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (self.vocab_size, width)) | {"model.norm": [width]}
        return {f"{name}.weight": jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}


def native(sizes, implementation="xla", wrap_layer=lambda f: f):
    """A function from the weights and the token ids to the logits."""
    size = sizes.hidden_size // sizes.num_attention_heads

    def normalized(x, gain):
        wide = x.astype(jnp.float32)
        return gain[None, None] * (wide * lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)

    def rotated(x):
        rates = 10_000 ** (-jnp.arange(0, size, 2, jnp.float32) / size)
        angles = jnp.tile(jnp.outer(jnp.arange(x.shape[1], dtype=jnp.float32), rates), 2)[None, :, None]
        first, second = jnp.split(x, 2, -1)
        turned = jnp.concatenate([-second, first], -1)
        return x * jnp.cos(angles).astype(x.dtype) + turned * jnp.sin(angles).astype(x.dtype)

    @wrap_layer
    def layer(x, w):
        h = normalized(x, w["input_layernorm"])
        q, k, v = ((h @ w[f"self_attn.{name}_proj"].T).reshape(*x.shape[:2], -1, size) for name in "qkv")
        mixed = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True, implementation=implementation)
        x = x + mixed.reshape(x.shape) @ w["self_attn.o_proj"].T
        h = normalized(x, w["post_attention_layernorm"])
        return x + (jax.nn.silu(h @ w["mlp.gate_proj"].T) * (h @ w["mlp.up_proj"].T)) @ w["mlp.down_proj"].T

    def logits(weights, ids):
        named = {name.removeprefix("model.").removesuffix(".weight"): x for name, x in weights.items()}
        prefixes = (f"layers.{i}." for i in range(sizes.num_hidden_layers))
        layers = ({name.removeprefix(p): x for name, x in named.items() if name.startswith(p)} for p in prefixes)
        return (
            normalized(functools.reduce(layer, layers, named["embed_tokens"][ids]), named["norm"]) @ named["lm_head"].T
        )

    return logits


def in_pytorch(sizes, dtype):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(**dataclasses.asdict(sizes), use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, jnp.dtype(dtype).name)).eval()


def imported(model, ids, check=False):
    """The model's weights, and the same function as `native` gives: plain, and with `checkpointed()`."""
    module, weights, buffers = hlocall.from_torch(model, (ids,), check=check)
    modules = module, module.checkpointed()
    return weights, *(lambda weights, ids, f=f: f(weights, buffers, ids)[0]["logits"] for f in modules)


def gradient(logits):
    """The loss of predicting each next token, with its gradient."""

    def loss(weights, ids):
        likelihoods = jax.nn.log_softmax(logits(weights, ids).astype(jnp.float32))
        return -jnp.take_along_axis(likelihoods, jnp.roll(ids, -1, 1)[..., None], -1).mean()

    return jax.value_and_grad(loss)
