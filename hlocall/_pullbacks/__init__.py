"""Differentiates a module by the pullback that its producer recorded, or else by its ops."""

from hlocall._pullbacks import custom_backward, inner_gradient
from hlocall._pullbacks.recorded import FindPullback, Passes, Pullback, Unusable, differentiable
from hlocall._pullbacks.signature import covered_inputs
