"""Removes torch-mlir's quantized tensors, such as `!torch.vtensor<[2],!torch.qint8>`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from torchloom.dialects import torch_types as types
from torchloom.dialects.functions import functions, nested_ops
from torchloom.dialects.locations import blaming, spelling_of
from torchloom.dialects.schemas import SCHEMAS
from torchloom.dialects.torch_builder import TorchBuilder
from torchloom.dialects.torch_ops import ConstantOp
from torchloom.shape_lib.dtypes import FLOAT32, INT32, STORAGE, DType
from torchloom.shape_lib.meta import require
from torchloom.shape_lib.registry import Registry

converts = Registry()

# For each op, a letter for each operand: q if it is quantized.
_OPERANDS = {
    "quantize_per_tensor": "....",
    "quantize_per_channel": ".....",
    "_make_per_tensor_quantized_tensor": "...",
    "_make_per_channel_quantized_tensor": "....",
    **dict.fromkeys(("int_repr", "dequantize.self", "dequantize.tensor", "relu"), "q"),
    **dict.fromkeys(("mm", "bmm", "matmul"), "qq"),
    "torch.tensor_static_info_cast": "q",
    "convolution": "qq.......",
}


@dataclass(frozen=True)
class Quantized:
    """What a quantized tensor holds. The sums of a product have no scale yet."""

    steps: SSAValue
    dtype: DType
    parameters: Sequence[SSAValue] = ()  # the scale, the zero point and any axis

    @property
    def kind(self) -> str:
        return "per_channel" if len(self.parameters) == 3 else "per_tensor"


@dataclass(frozen=True)
class RemoveQuantizedTypes(ModulePass):
    """Rewrites ops on quantized tensors into ops on integers, scales and zero points."""

    name = "torch-remove-quantized-types"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for function in functions(module):
            with blaming(function):
                is_plain = not any(map(_storage, function.args))
                require(is_plain, "an argument must not be quantized; pass its integers")
            found: dict[SSAValue, Quantized] = {}
            ops = [
                op for op in nested_ops(function) if any(map(_storage, (*op.operands, *op.results)))
            ]
            for op in ops:
                with blaming(op):
                    _convert(op, found)
            for op in reversed(ops):
                Rewriter.erase_op(op)


def _storage(x: SSAValue) -> DType | None:
    """The type of the integers of a quantized tensor."""
    dtype = x.type.data.dtype if isinstance(x.type, types.ValueTensorType) else None
    return STORAGE.get(dtype) if dtype else None


def _like(x: SSAValue, dtype: DType) -> Attribute:
    require(isinstance(x.type, types.ValueTensorType), f"expected a tensor, but got {x.type}")
    assert isinstance(x.type, types.ValueTensorType)
    return types.ValueTensorType(x.type.data._replace(dtype=dtype))


def _convert(op: Operation, found: dict[SSAValue, Quantized]) -> None:
    name = spelling_of(op).removeprefix("torch.aten.")
    require(name in converts and len(op.results) == 1, "is not supported on quantized tensors")
    converter, [result], b = converts[name], op.results, TorchBuilder.before(op)
    operands = [found.get(x, x) for x in op.operands]
    kinds = "".join("q" if isinstance(x, Quantized) else "." for x in operands)
    require(kinds == _OPERANDS[name], "has the wrong number or kinds of operands")
    value = converter(b, result, *operands)
    if isinstance(value, Quantized) and _storage(result):
        found[result] = value
    else:
        require(not _storage(result), f"cannot give {result.type}")
        result.replace_all_uses_with(b.cast(getattr(value, "steps", value), result.type))


def _call(b: TorchBuilder, target: str, result: Attribute, *arguments: Any) -> SSAValue:
    """The operands were not verified while parsing, since these ops have no schemas."""
    for (name, wanted), x in zip(SCHEMAS[target].parameters, arguments):
        if isinstance(x, SSAValue):
            require(types.fits(x.type, wanted), f"'{name}' must be {wanted}, but is {x.type}")
    return b.call(target, *arguments, results=[result])[0]


def _declared(result: SSAValue) -> DType:
    dtype = _storage(result)
    require(dtype is not None, f"must give a quantized tensor, not {result.type}")
    assert dtype is not None
    return dtype


def _limits(dtype: DType) -> tuple[float, float, DType]:
    return dtype.lowest, dtype.highest, dtype


@converts("quantize_per_tensor", "quantize_per_channel")
def _quantize(b: TorchBuilder, result: SSAValue, x: SSAValue, *options: SSAValue) -> Quantized:
    """The last option is the dtype, which the result tells too, and more fully."""
    made = Quantized(x, dtype := _declared(result), options[:-1])
    target, like = f"quantized_decomposed.quantize_{made.kind}", _like(result, dtype)
    return replace(made, steps=_call(b, target, like, x, *made.parameters, *_limits(dtype)))


@converts("_make_per_tensor_quantized_tensor", "_make_per_channel_quantized_tensor")
def _make(b: TorchBuilder, result: SSAValue, x: SSAValue, *parameters: SSAValue) -> Quantized:
    dtype = _declared(result)
    return Quantized(b.cast(x, _like(x, dtype)), dtype, parameters)


@converts("int_repr")
def _integers(b: TorchBuilder, result: SSAValue, x: Quantized) -> SSAValue:
    return x.steps


@converts("torch.tensor_static_info_cast")
def _cast(b: TorchBuilder, result: SSAValue, x: Quantized) -> Quantized:
    return replace(x, steps=b.cast(x.steps, _like(result, _declared(result))))


@converts("dequantize.self", "dequantize.tensor")
def _dequantize(b: TorchBuilder, result: SSAValue, x: Quantized) -> SSAValue:
    require(bool(x.parameters), "the sums of a product have no scale")
    dtype = (isinstance(result.type, types.ValueTensorType) and result.type.data.dtype) or FLOAT32
    arguments = x.steps, *x.parameters, *_limits(x.dtype), dtype
    target = f"quantized_decomposed.dequantize_{x.kind}"
    return _call(b, target, _like(result, dtype), *arguments)


def _zero_point(b: TorchBuilder, x: Quantized) -> SSAValue:
    require(len(x.parameters) == 2, "takes only tensors that have one zero point")
    zero, like = x.parameters[1], types.ValueTensorType(types.TensorInfo((), x.dtype))
    require(zero.type == types.INT, f"the zero point must be an int, but is {zero.type}")
    message = f"the zero point must be a value of {x.dtype}"
    if isinstance(source := zero.owner, ConstantOp):
        [number] = source.attribute_arguments()
        require(x.dtype.lowest <= number <= x.dtype.highest, message)
        return b.literal(np.array(number, x.dtype.numpy))
    for limit, target in (x.dtype.lowest, "ge.int"), (x.dtype.highest, "le.int"):
        b.check(b.call(target, zero, limit)[0], message)
    return _call(b, "full", like, [], zero, x.dtype, None, None, None)


@converts("relu")
def _rectify(b: TorchBuilder, result: SSAValue, x: Quantized) -> Quantized:
    steps = _call(b, "maximum", _like(result, x.dtype), x.steps, _zero_point(b, x))
    return replace(x, steps=steps)


@converts("mm", "bmm", "matmul")
def _product(b: TorchBuilder, result: SSAValue, x: Quantized, y: Quantized) -> Quantized:
    operands = x.steps, y.steps, _zero_point(b, x), _zero_point(b, y)
    return Quantized(_call(b, "torchloom.integer_matmul", _like(result, INT32), *operands), INT32)


@converts("convolution")
def _convolution(
    b: TorchBuilder, result: SSAValue, x: Quantized, weight: Quantized, *options: Any
) -> Quantized:
    """It gives the sums of the integers, plus a bias of int32."""
    bias, stride, padding, dilation, transposed, _, groups = options
    like, zeros = _like(result, INT32), (_zero_point(b, x), _zero_point(b, weight))
    if isinstance(flag := transposed.owner, ConstantOp) and flag.attribute_arguments() == [False]:
        geometry = stride, padding, dilation, groups
        target = "torchloom.integer_convolution"
        sums = _call(b, target, like, x.steps, weight.steps, *zeros, *geometry)
        return Quantized(sums if bias.type == types.NONE else _biased(b, sums, bias), INT32)
    centred = []
    for operand, zero in zip((x, weight), zeros):
        wide = _like(operand.steps, INT32)
        steps = _call(b, "to.dtype", wide, operand.steps, INT32, False, False, None)
        centred.append(_call(b, "sub.Tensor", wide, steps, zero, 1))
    return Quantized(_call(b, "convolution", like, *centred, bias, *options[1:]), INT32)


def _biased(b: TorchBuilder, sums: SSAValue, bias: SSAValue) -> SSAValue:
    assert isinstance(sums.type, types.ValueTensorType)
    sizes = sums.type.data.sizes
    require(sizes is not None, "the rank of its result must be declared")
    spread = [1, -1, *[1] * (len(sizes or ()) - 2)]
    by_filter = types.ValueTensorType(types.TensorInfo(None, INT32))
    return _call(b, "add.Tensor", sums.type, sums, _call(b, "view", by_filter, bias, spread), 1)
