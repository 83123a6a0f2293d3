"""Passes on precision: 64-bit work while `jax_enable_x64` is off, `Module.astype`, and exact quotients."""

from hlocall._precision.float_types import FLOAT_TYPES, boundary_types, change_float_type, main_float_type
from hlocall._precision.narrowing import narrow_integers, with_narrow_boundary
from hlocall._precision.quotients import divide_exactly
from hlocall._precision.wide_work import enclose_wide_work, fold_wide_splats
