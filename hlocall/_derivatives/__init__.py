"""Passes that restore the derivatives which lowering erased, each beside the rules of the ops that it puts in."""

from hlocall._derivatives import activations, logarithms, powers
from hlocall._derivatives.bitcasts import recover_rescalings, refuse_lost_tangents
from hlocall._derivatives.discarded_work import guard_discarded_work
from hlocall._derivatives.expanded_functions import recover_expanded_functions
from hlocall._derivatives.idioms import recover_idioms
from hlocall._derivatives.jax_functions import recover_jax_functions
from hlocall._derivatives.kinks import align_kinks
from hlocall._derivatives.linear_solvers import recover_linear_solvers
from hlocall._derivatives.norms import restore_curvature_of_norms
