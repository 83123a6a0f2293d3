"""Hugging Face's caches, in and out."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close
from torch_models import DYNAMIC, torch

import hlocall

transformers = pytest.importorskip("transformers")

IDS = torch.tensor([[5, 3, 7, 1, 9, 4, 12, 2, 8]])


def decoder(kind, **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 4}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.5}
    model = getattr(transformers, f"{kind}ForCausalLM")(getattr(transformers, f"{kind}Config")(**sizes, **options))
    keyword = next(
        name
        for name in inspect.signature(model.forward).parameters
        if name in ("cache", "past_key_values", "cache_params")
    )
    return model.eval(), keyword, model(IDS, use_cache=False).logits.detach()[0]


def cache_in(outputs):
    return next(x for x in outputs.values() if isinstance(x, dict))


@pytest.mark.parametrize(
    ("kind", "options"),
    [("Llama", {}), ("Mistral", {}), ("Mistral", {"sliding_window": 4}), ("Mamba", {"state_size": 2})],
    ids=["full", "a wide window", "a window that slides", "recurrent"],
)
def test_a_prompt_fills_a_static_cache_that_a_scan_then_carries(kind, options):
    model, keyword, want = decoder(kind, **options)
    cache = transformers.StaticCache(config=model.config, max_cache_len=12)
    prefill, params, buffers = hlocall.from_torch(model, (IDS[:, :3],), {keyword: cache}, check=False)
    first = prefill(params, buffers, IDS[:, :3], **{keyword: cache})[0]
    with torch.no_grad():
        model(IDS[:, :3], **{keyword: cache})
    decode, _, _ = hlocall.from_torch(model, (IDS[:, :1],), {keyword: cache})

    def step(cache, token):
        outputs = decode(params, buffers, token.reshape(1, 1), **{keyword: cache})[0]
        return cache_in(outputs), outputs["logits"][0, 0]

    assert_close(step(cache, IDS[0, 3].numpy())[1], want[3], atol=1e-4)
    rest = jax.lax.scan(step, cache_in(first), jnp.array(IDS[0, 3:].tolist()))[1]
    assert_close(np.vstack([first["logits"][0], rest]), want, atol=1e-4)


def test_a_cache_that_grows_has_a_dynamic_length():
    model, keyword, want = decoder("Llama")
    with torch.no_grad():
        cache = next(x for x in model(IDS[:, :3]).values() if isinstance(x, transformers.Cache))
    shapes = {keyword: {"layers": [{"keys": {2: DYNAMIC}, "values": {2: DYNAMIC}}]}}
    module, params, buffers = hlocall.from_torch(
        model, (IDS[:, :1],), {keyword: cache}, dynamic_shapes=shapes, check=False
    )
    for i in 3, 4:
        outputs = module(params, buffers, IDS[:, i : i + 1], **{keyword: cache})[0]
        assert_close(outputs["logits"][0, 0], want[i], atol=1e-4)
        cache = cache_in(outputs)


def test_a_language_model_takes_one_token_in_a_batch_of_one():
    model, _, want = decoder("Llama", use_cache=False)
    shapes = {"input_ids": {0: DYNAMIC, 1: DYNAMIC}}
    module, params, buffers = hlocall.from_torch(model, (IDS.repeat(2, 1),), dynamic_shapes=shapes, check=False)
    assert_close(module(params, buffers, IDS[:, :1])[0]["logits"][0], want[:1], atol=1e-4)
