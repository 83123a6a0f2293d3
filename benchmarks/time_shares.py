"""Shows where the gradient of a PyTorch model spends its time on a CPU, in XLA and in eager PyTorch.

"Products" are matrix products, and in PyTorch the fused attention that holds some of them. "System" is the share of
processor time that the operating system takes, which is nearly all for fresh pages of memory.
"""

import argparse
import functools
import pathlib
import re
import resource
import tempfile

import jax
import torch
from beside_pytorch import MODELS, imported, in_pytorch, model_and_input, time_ratio
from speed import timed

RUNS = 10


def products_in_xla(compiled, job):
    """Their share of the kernels' time."""
    text = compiled.as_text()
    with_product = {body.split()[0] for body in text.split("\n\n") if " dot(" in body}
    kernels = re.findall(r"%(\S+) = (.*)", text[text.index("\nENTRY") :])
    is_product = {
        name: " dot(" in rest or not with_product.isdisjoint(re.findall(r"calls=([^,\s]+)", rest))
        for name, rest in kernels
    }
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(RUNS):
                timed(job)
        profile = jax.profiler.ProfileData.from_file(str(next(pathlib.Path(folder).rglob("*.xplane.pb"))))
    events = [x for plane in profile.planes for line in plane.lines for x in line.events if x.name in is_product]
    return sum(x.duration_ns for x in events if is_product[x.name]) / sum(x.duration_ns for x in events)


def products_in_pytorch(job):
    with torch.profiler.profile() as profile:
        for _ in range(RUNS):
            job()
    times = {x.key: x.self_cpu_time_total for x in profile.key_averages()}
    return sum(time for name, time in times.items() if re.search("mm$|attention", name)) / sum(times.values())


def faults_and_system(job):
    before = resource.getrusage(resource.RUSAGE_SELF)
    for _ in range(RUNS):
        timed(job)
    after = resource.getrusage(resource.RUSAGE_SELF)
    system, user = after.ru_stime - before.ru_stime, after.ru_utime - before.ru_utime
    return f"{(after.ru_minflt - before.ru_minflt) // RUNS:,} | {system / (system + user):.0%}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["ViT", "BERT"])
    print(f"| model | in | gradient | of which products | page faults | system |\n{'| --- ' * 6}|")
    for name in parser.parse_args().models:
        model, x = model_and_input(name)
        loss, args = imported(model, x)
        compiled = jax.jit(jax.value_and_grad(loss)).lower(*args).compile()
        ours, theirs = functools.partial(compiled, *args), in_pytorch(model, x)[1]
        ratio = time_ratio(ours, theirs)
        shares = ratio * products_in_xla(compiled, ours), products_in_pytorch(theirs)
        print(f"| {name} | XLA | {ratio:.2f} | {shares[0]:.2f} | {faults_and_system(ours)} |")
        print(f"| {name} | PyTorch | 1.00 | {shares[1]:.2f} | {faults_and_system(theirs)} |", flush=True)
