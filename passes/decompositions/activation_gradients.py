"""What the backward passes of `glu`, `rrelu` and `log_sigmoid` need."""

from typing import Any

from torchloom.dialects.shorthands import Ops, converted
from torchloom.passes.decompositions import decomposes
from torchloom.passes.decompositions.elementwise import halves
from torchloom.shape_lib.meta import TensorMeta, require_shape
from torchloom.shape_lib.symbolic import Dim, real


@decomposes("glu_backward")
def gated_linear_unit(ops: Ops, gradient: TensorMeta, x: TensorMeta, dim: Dim) -> Any:
    value, gate = halves(ops, x, dim)
    require_shape(gradient.dims, value.dims, "grad_output")
    gradient, share = converted(ops, gradient, value.dtype), ops("sigmoid", gate)
    of_gate = ops("sigmoid_backward", ops("mul.Tensor", gradient, value), share)
    return converted(ops, ops("cat", [ops("mul.Tensor", gradient, share), of_gate], dim), x.dtype)


@decomposes("rrelu_with_noise_backward")
def random_relu(
    ops: Ops, gradient: TensorMeta, x: TensorMeta, noise: TensorMeta, *options: Any
) -> Any:
    lower, upper, training, is_result = options
    if training:
        return ops("mul.Tensor", gradient, noise)
    slope = real("div", real("add", lower, upper), 2)
    return ops("leaky_relu_backward", gradient, x, slope, is_result)


@decomposes("log_sigmoid_forward")
def log_sigmoid(ops: Ops, x: TensorMeta) -> Any:
    """Eager's backward op reads the second result."""
    return ops("log_sigmoid", x), ops("exp", ops("neg", ops("abs", x)))
