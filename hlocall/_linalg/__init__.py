"""Linear algebra: each device's kernels become routines, which are ops with a rule in JAX."""

from hlocall._linalg import ducc_fft, householder, kernels, spectral, triangular, updates
from hlocall._linalg.jax_routines import recover_jax_routines
from hlocall._linalg.matrix_functions import recover_matrix_functions
from hlocall._linalg.unused_results import drop_unused_results
