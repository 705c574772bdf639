"""The backward ops of activations and of softmax. Each takes the result's gradient first."""

from torchloom.shape_lib.dtypes import FLOATS
from torchloom.shape_lib.meta import TensorMeta, axis_of, dtype_argument, require_shape, rule
from torchloom.shape_lib.operands import Operand, require_same_dtype
from torchloom.shape_lib.rules.elementwise import gelu, numeric, of_floats, promoted
from torchloom.shape_lib.symbolic import Dim, Float


def _tensors(*operands: Operand) -> list[TensorMeta]:
    return [x for x in operands if isinstance(x, TensorMeta)]


@rule("threshold_backward")
def of_numbers(*operands: Operand) -> TensorMeta:
    return numeric(*_tensors(*operands))


@rule("hardtanh_backward", "hardshrink_backward", "softshrink_backward", "leaky_relu_backward")
@rule("sigmoid_backward", "tanh_backward", "logit_backward", "silu_backward", "mish_backward")
@rule("hardsigmoid_backward", "hardswish_backward", "elu_backward", "softplus_backward")
def elementwise(*operands: Operand) -> TensorMeta:
    return of_floats(promoted(*_tensors(*operands)))


@rule("gelu_backward")
def gelu_backward(gradient: TensorMeta, x: TensorMeta, approximate: str) -> TensorMeta:
    return gelu(promoted(gradient, x), approximate)


@rule("_prelu_kernel_backward")
def prelu_backward(*tensors: TensorMeta) -> tuple[TensorMeta, TensorMeta]:
    """The weight's gradient is not summed yet."""
    return (result := elementwise(*tensors)), result


@rule("log_sigmoid_backward")
def log_sigmoid_backward(gradient: TensorMeta, x: TensorMeta, buffer: TensorMeta) -> TensorMeta:
    return elementwise(gradient, x)


@rule("native_dropout_backward")
def dropout_backward(gradient: TensorMeta, mask: TensorMeta, scale: Float) -> TensorMeta:
    return elementwise(gradient, mask)


@rule("_softmax_backward_data", "_log_softmax_backward_data")
def softmax_backward(gradient: TensorMeta, y: TensorMeta, dim: Dim, dtype: Dim) -> TensorMeta:
    y.require_dtype(*FLOATS, name="output")
    require_same_dtype(y, gradient, "grad_output")
    require_shape(gradient.dims, y.dims, "grad_output")
    axis_of(dim, y.rank)
    return of_floats(TensorMeta(y.shape, dtype_argument(dtype, y.dtype)))
