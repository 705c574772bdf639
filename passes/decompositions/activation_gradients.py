"""What the backward passes of `glu` and `log_sigmoid` need."""

from typing import Any

from torchloom.dialects.shorthands import Ops, converted
from torchloom.passes.decompositions import decomposes
from torchloom.passes.decompositions.elementwise import halves
from torchloom.shape_lib.meta import TensorMeta, require_shape
from torchloom.shape_lib.symbolic import Dim


@decomposes("glu_backward")
def gated_linear_unit(ops: Ops, gradient: TensorMeta, x: TensorMeta, dim: Dim) -> Any:
    value, gate = halves(ops, x, dim)
    require_shape(gradient.dims, value.dims, "grad_output")
    gradient, share = converted(ops, gradient, value.dtype), ops("sigmoid", gate)
    of_gate = ops("sigmoid_backward", ops("mul.Tensor", gradient, value), share)
    return converted(ops, ops("cat", [ops("mul.Tensor", gradient, share), of_gate], dim), x.dtype)


@decomposes("log_sigmoid_forward")
def log_sigmoid(ops: Ops, x: TensorMeta) -> Any:
    """Eager's backward op reads the second result."""
    return ops("log_sigmoid", x), ops("exp", ops("neg", ops("abs", x)))
