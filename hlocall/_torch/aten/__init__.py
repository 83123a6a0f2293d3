"""PyTorch's ops as small JAX functions, in a file for each family. `registry.py` says how a rule is called.

`jax.export` writes the rules out as StableHLO, which keeps no custom derivative. So a rule is made of ops whose own
derivatives are PyTorch's, or of the markers in `markers.py`.
"""

from hlocall._torch.aten import (
    activations,
    arithmetic,
    attention,
    bessel,
    control_flow,
    convolution,
    creation,
    data_movement,
    draws,
    fourier,
    functions,
    indexing,
    kinks,
    linear_algebra,
    losses,
    normalization,
    pooling,
    products,
    recurrent,
    reductions,
    resizing,
    sorting,
)
from hlocall._torch.aten.decompositions import decomposition_table
from hlocall._torch.aten.dtypes import numpy_type
from hlocall._torch.aten.evaluator import as_numpy, evaluate, export
from hlocall._torch.aten.fixed_draws import FIXED_DRAWS, FixedDraws
from hlocall._torch.aten.markers import marker, stop_gradient, with_gradient_of
from hlocall._torch.aten.registry import rule
from hlocall._torch.aten.sizes import dimension, like
from hlocall._torch.aten.whole_ops import WholeOps
