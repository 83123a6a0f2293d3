"""Pretrained models from Hugging Face through `from_torch`. Needs torch, optax and transformers.

training      20 steps of AdamW on padded batches with distilgpt2, in JAX and in PyTorch
importing     the time and the peak memory of importing BART-large (on Linux)
checkpointed  the memory and the arithmetic of BERT's gradient, with and without `checkpointed()`
"""

import argparse
import pathlib
import re
import time

import jax
import jax.numpy as jnp
import optax
import torch
import transformers

import hlocall


def training():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")

    def batch(step):
        texts = [f"On day {step} we counted" + f" {step * i} gulls and" * (2 + 3 * i) + " went home." for i in (0, 1)]
        inputs = dict(tokenizer(texts, padding="max_length", max_length=32, truncation=True, return_tensors="pt"))
        return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}

    module, params, buffers = hlocall.from_torch(model, (), batch(0))
    ours, theirs = optax.adamw(5e-5, weight_decay=0.01), torch.optim.AdamW(model.parameters(), 5e-5, weight_decay=0.01)

    @jax.jit(donate_argnums=(0, 1))
    def update(params, state, inputs):
        loss, gradient = jax.value_and_grad(lambda params: module(params, buffers, **inputs)[0]["loss"])(params)
        updates, state = ours.update(gradient, state, params)
        return optax.apply_updates(params, updates), state, loss

    state, losses = ours.init(params), []
    for inputs in map(batch, range(20)):
        params, state, loss = update(params, state, {name: x.numpy() for name, x in inputs.items()})
        theirs.zero_grad()
        (reference := model(**inputs).loss).backward()
        theirs.step()
        losses.append((float(loss), reference.item()))
    distance = max(abs(a - b) for a, b in losses)
    print(f"The loss goes from {losses[0][0]:.3f} to {losses[-1][0]:.3f}, at most {distance:.0e} from PyTorch's.")


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1])


def importing():
    model = transformers.AutoModel.from_pretrained("facebook/bart-large-cnn", use_cache=False).eval()
    for weight in model.parameters():  # They may be mapped from the file, and not yet be in memory.
        weight.sum()
    before, start = resident("VmRSS"), time.perf_counter()
    _, params, _ = jax.block_until_ready(hlocall.from_torch(model, (torch.randint(3, 999, (2, 64)),), check=False))
    size, seconds = sum(x.nbytes for x in params.values()), time.perf_counter() - start
    peak = (resident("VmHWM") - before) / size
    print(f"{size / 2**20:.0f} MiB of weights take {seconds:.0f} s, and at the peak {peak:.2f} times their size.")


def checkpointed():
    model = transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased").eval()
    ids = torch.randint(3, 999, (8, 512))
    plain, params, buffers = hlocall.from_torch(model, (ids,), check=False)
    modules = {"plain": plain, "checkpointed": plain.checkpointed()}
    for name, module in modules.items():

        def loss(params, ids, module=module):
            return jnp.sin(module(params, buffers, ids)[0]["last_hidden_state"]).mean()

        # Without this option JAX 0.10's CPU compiler undoes every checkpoint outside a loop.
        lowered = jax.jit(jax.value_and_grad(loss)).lower(params, ids.numpy())
        compiled = lowered.compile({"xla_disable_hlo_passes": "cse_barrier_expander"})
        memory, flops = compiled.memory_analysis().temp_size_in_bytes, compiled.cost_analysis()["flops"]
        print(f"{name}: {memory / 2**20:.0f} MiB, {flops / 1e9:.0f} GFLOP")


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (training, importing, checkpointed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=jobs)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    jax.config.update("jax_default_matmul_precision", "highest")
    jobs[parser.parse_args().job]()
