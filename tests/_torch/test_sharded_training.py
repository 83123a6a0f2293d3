"""examples/sharded_training.py, on eight CPU devices."""

import os
import pathlib
import subprocess
import sys

import pytest
from helpers import assert_close, companion

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

RUN = """
import sys, numpy as np, sharded_training
weights, losses = sharded_training.train(sys.argv[1], [np.arange(256, dtype=np.int32).reshape(8, 32) % 96] * 3)
assert all(len(x.addressable_shards) == 8 == x.size // x.addressable_data(0).size for x in weights.values())
print(*losses)
"""


def test_a_checkpoint_in_several_files_trains_as_in_pytorch(tmp_path):
    companion("optax")
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 96,
    }
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True, initializer_range=0.2)
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    examples = pathlib.Path(__file__).parents[2] / "examples"
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    run = subprocess.run(
        [sys.executable, "-c", RUN, tmp_path], cwd=examples, env=env, stdout=subprocess.PIPE, check=True
    )

    ids, want = torch.arange(256).reshape(8, 32) % 96, []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        want.append(loss.item())
    assert_close(list(map(float, run.stdout.split())), want)
