"""`nox` runs the linter, the type checker and the tests on three versions of JAX. `nox -l` lists the other sessions."""

import glob
import os

import nox

TORCH = "torch==2.13.0"

nox.options.default_venv_backend = "uv|virtualenv"
nox.options.error_on_missing_interpreters = True


@nox.session
def lint(session):
    session.install("ruff")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session(python="3.13")
def types(session):
    session.install(".", "mypy")
    session.run("mypy")


@nox.session
@nox.parametrize(
    "python,jax",
    [("3.11", "jax==0.10.0"), ("3.13", "jax==0.11.1"), ("3.13", "jax")],
    ids=["oldest", "colab", "newest"],
)
def tests(session, jax):
    session.install("-e", ".[test]", jax)
    env = {"HLOCALL_NEED_COMPANIONS": "1"} if jax == "jax==0.10.0" else {}
    session.run("pytest", "-n", "auto", *session.posargs, env=env)


@nox.session(default=False)
def fuzz(session):
    """Generated programs and mutated modules, at length."""
    session.install("-e", ".[test]")
    examples = os.environ.get("HLOCALL_FUZZ_EXAMPLES", "2000")
    session.run("pytest", "-n", "auto", "tests/fuzz", *session.posargs, env={"HLOCALL_FUZZ_EXAMPLES": examples})


@nox.session(default=False)
@nox.parametrize("python,jax", [("3.11", "jax==0.10.0"), ("3.13", "jax")], ids=["oldest", "newest"])
def sweep(session, jax):
    """JAX's public functions as modules for three platforms, against their own values and gradients."""
    session.install("-e", ".", jax)
    session.run("python", "tests/sweep/sweep.py", *session.posargs)


@nox.session(default=False)
def bench(session):
    """Speed and memory beside native JAX. Arguments after `--` go to benchmarks/speed.py."""
    session.install("-e", ".")
    session.run("python", "benchmarks/speed.py", *session.posargs)
    for job in "eager 100", "ops 10000", "ops 100000", "memory 50", "memory 500", "modules 5000":
        session.run("python", "benchmarks/scaling.py", *job.split())


@nox.session(default=False, python="3.12")
def peers(session):
    """The speed benchmark with Enzyme-JAX, on the JAX that it needs."""
    session.install("-e", ".", "enzyme-ad")
    session.run("python", "benchmarks/speed.py", *session.posargs)


@nox.session(default=False)
@nox.parametrize(
    "python,packages",
    [("3.11", ["torch==2.9.*", "jax==0.10.0"]), ("3.13", ["torch", "jax"])],
    ids=["oldest", "newest"],
)
def pytorch(session, packages):
    """The tests of `from_torch`, on the oldest PyTorch that it supports and on the newest."""
    session.install("-e", ".[torch]", "expecttest", "hypothesis", "pytest", "setuptools", "transformers", *packages)
    session.run("pytest", "-q", "tests/_torch", *session.posargs)


@nox.session(default=False, python="3.11", venv_backend="venv")
def notebooks(session):
    """The notebooks with their install cells, and the manual's pages that need PyTorch."""
    session.env["PIP_COMPILE"] = "0"  # Compiling all of PyTorch to bytecode takes longer than the tests do.
    session.install(TORCH)
    session.install("expecttest", "hypothesis", "ipykernel", "jax", "nbconvert", "pytest")
    paths = sorted(glob.glob("notebooks/*.ipynb"))
    options = ["--to", "notebook", "--execute", "--output-dir", session.create_tmp()]
    session.run("jupyter", "nbconvert", *options, *paths, env={"HLOCALL_SOURCE": os.getcwd(), "HLOCALL_STEPS": "4"})
    session.run("pytest", "-q", "tests/test_docs.py", "-k", "torch or scale or extending or README")


@nox.session(default=False, python="3.13")
def tensorflow(session):
    """The tests of `from_tensorflow`."""
    session.install("-e", ".", "pytest", "tensorflow-cpu")
    session.run("pytest", "-q", "tests/_tensorflow", *session.posargs)
    session.run("pytest", "-q", "tests/test_docs.py", "-k", "tensorflow")


@nox.session(default=False, python="3.11", venv_backend="venv")
def pretrained(session):
    """PyTorch models beside PyTorch itself: speed, training, importing and memory."""
    session.install(TORCH)
    session.install("-e", ".[torch]", "optax", "transformers")
    session.run("python", "benchmarks/beside_pytorch.py")
    session.run("python", "benchmarks/time_shares.py")
    for job in "training", "importing", "checkpointed":
        session.run("python", "benchmarks/pretrained.py", job)


@nox.session(default=False, python="3.13")
def h100(session):
    """A training step, compiled for H100s and not run. It needs no GPU, but a JAX that compiles cuDNN without one."""
    session.install("-e", ".", "jax[cuda13]==0.11.2", "pytest")
    env = {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
    session.run("pytest", "-q", "tests/_tuning/test_h100.py", *session.posargs, env=env)


@nox.session(default=False, python="3.13")
def gpu(session):
    """On this machine's GPU: a training step with its self-check beside native JAX and PyTorch, and then the tests.

    The tuning is tested whole, and the rest by a sample. Arguments after `--` go to that sample.
    """
    session.install("-e", ".[test,torch]", "jax[cuda13]", "transformers")
    session.env.update(JAX_PLATFORMS="cuda,cpu", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    session.run("python", "benchmarks/training_step.py")
    session.run("pytest", "-q", "-n", "8", "tests/_tuning", "--ignore=tests/_tuning/test_h100.py")
    session.run("pytest", "-q", "-n", "8", "--ignore=tests/_tuning", *(session.posargs or ["--every", "8"]))


@nox.session(default=False)
def docs(session):
    """Builds the manual into site/, and fails on any warning. `-- serve` shows it as you edit."""
    session.install("mkdocs<2", "mkdocs-material", "mkdocstrings[python]", "ruff")
    session.run("mkdocs", *(session.posargs or ["build"]), "--strict", env={"NO_MKDOCS_2_WARNING": "1"})


@nox.session(default=False, python="3.11", venv_backend="venv")
def exporters(session):
    """The manual's recipes for ONNX and torch-mlir."""
    session.install(TORCH)
    session.install("-e", ".", "onnx", "pytest", "torch-mlir")
    session.run("pytest", "-q", "tests/test_docs.py", "-k", "other-producers")


@nox.session(default=False, python="3.12", venv_backend="venv")
def old_jax(session):
    """The first notebook, whose install cell must upgrade a JAX that is too old for hlocall."""
    session.env.update(PIP_COMPILE="0", HLOCALL_SOURCE=os.getcwd())
    session.install("ipykernel", "jax==0.7.2", "nbconvert")
    options = ["--to", "notebook", "--execute", "--output-dir", session.create_tmp()]
    session.run("jupyter", "nbconvert", *options, "notebooks/1_first_steps.ipynb")
