import gc
import os

import jax
import pytest
from sampling import pytest_addoption, pytest_collection_modifyitems  # noqa: F401

pytest.register_assert_rewrite("passes")
gc.set_threshold(100_000)  # Tracing makes many small objects, and the default collects far too often.
os.environ["HLOCALL_VERIFY_IR"] = "1"
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture
def on_cpu():
    """For a test of a CPU's own kernels or compiler. Any other test runs on JAX's default device."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield
