"""Call a StableHLO module as an ordinary JAX function, under `jit`, `vmap` and `grad`."""

from hlocall._errors import HloCallError
from hlocall._export import export
from hlocall._module.api import hlo_call, load
from hlocall._module.module import Module
from hlocall._tensorflow.api import from_tensorflow
from hlocall._torch.api import from_torch

__all__ = ["HloCallError", "Module", "export", "from_tensorflow", "from_torch", "hlo_call", "load"]
