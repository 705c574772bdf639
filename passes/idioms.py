"""Rewrites the forms of ops that importers write into the forms that the shape rules take."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from torchloom.dialects import torch_types as types
from torchloom.dialects.dataflow import producer
from torchloom.dialects.functions import nested_ops
from torchloom.dialects.locations import blaming
from torchloom.dialects.schemas import SCHEMAS
from torchloom.dialects.torch_builder import TorchBuilder
from torchloom.dialects.torch_ops import ConstantOp, ListConstructOp, TorchOp
from torchloom.dialects.torch_values import any_value_of, type_of
from torchloom.passes.decompositions import OPS
from torchloom.passes.decompositions.counting import dtype_of_counts
from torchloom.shape_lib.dtypes import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    INT64,
    STORAGE,
    UINT8,
    DType,
)
from torchloom.shape_lib.meta import TensorMeta, UnknownRankError, require
from torchloom.shape_lib.operands import known_dtype
from torchloom.shape_lib.registry import Registry
from torchloom.shape_lib.rules.indexing import is_mask, masked_axes
from torchloom.shape_lib.symbolic import all_of, equal

rewrites = Registry()
_SAME_TENSOR = ("detach", "alias")  # as autograd saves one


@dataclass(frozen=True)
class RewriteIdioms(ModulePass):
    """Turns masks among indices into positions, and settles types that torch-mlir leaves loose."""

    name = "torch-rewrite-idioms"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for op in nested_ops(module):
            if isinstance(op, TorchOp) and (rewrite := rewrites.get(op.target or op.spelling)):
                # If a rank is unknown the op stays, and a later pass reports that.
                with blaming(op), suppress(UnknownRankError):
                    rewrite(TorchBuilder.before(op), op)


def _declared(b: TorchBuilder, x: SSAValue) -> Any:
    """What the type of `x` says of it. The builder may then read its dynamic sizes from `x`."""
    b.offer(value := any_value_of(x.type), x)
    return value


def _positions_type(*sizes: int | None) -> Attribute:
    return types.ValueTensorType(types.TensorInfo(sizes, INT64))


@rewrites("index.Tensor", "index.Tensor_hacked_twin", "index_put", "index_put.hacked_twin")
def _masks_as_positions(b: TorchBuilder, op: TorchOp) -> None:
    """A mask stands for the positions where it is set: an index for each of its axes."""
    if not isinstance(listed := producer(op.operands[1]), ListConstructOp):
        return
    x, *indices = (_declared(b, value) for value in (op.operands[0], *listed.operands))
    if not all(isinstance(index, TensorMeta | None) for index in indices):
        return
    if not any(map(is_mask, indices)):
        return
    if "put" in op.target and masked_axes(indices, _declared(b, op.operands[2])):
        return
    expanded: list[SSAValue] = []
    for ssa, index in zip(listed.operands, indices):
        if not is_mask(index) or not index.rank:
            expanded.append(ssa)
            continue
        covered = x.dims[len(expanded) :][: index.rank]
        message = f"the mask must have shape {list(covered)}, but has {list(index.dims)}"
        fits = len(covered) == index.rank and all_of(*map(equal, index.dims, covered))
        require(fits is not False, message)
        b.check(fits, message)
        [found] = b.call("nonzero", ssa, results=[_positions_type(None, index.rank)])
        for axis in range(index.rank):
            expanded += b.call("select.int", found, 1, axis, results=[_positions_type(None)])
    op.operands[1] = b.operand(expanded, "Tensor[]" if "twin" in op.target else "Tensor?[]")


def _tensors(types_: Sequence[Attribute]) -> list[TensorMeta]:
    return [x for x in map(any_value_of, types_) if isinstance(x, TensorMeta) and x.dtype]


@rewrites("prim.NumToTensor.Scalar")
def _number_as_tensor(b: TorchBuilder, op: TorchOp) -> None:
    """torch-mlir declares a Python float as float32, even where PyTorch would not round it so."""
    for declared in _tensors(op.result_types):
        for use in list(op.results[0].uses):
            user, dtype = use.operation, declared.dtype
            are_scalars = all(x.shape == () for x in _tensors(user.operand_types))
            for result in _tensors(user.result_types)[:1] if "Tensor" in user.name else ():
                assert dtype and result.dtype
                if result.dtype.is_float and (are_scalars or result.dtype is FLOAT64):
                    dtype = result.dtype
            like = type_of(TensorMeta((), dtype))
            [user.operands[use.index]] = b.call(
                "scalar_tensor", op.operands[0], dtype, None, None, None, results=[like]
            )
        Rewriter.erase_op(op)


@rewrites("torch.aten.fmod.int")
def _modulo(b: TorchBuilder, op: TorchOp) -> None:
    """With an integer result, this is how torch-mlir spells Python's `%` on sizes."""
    if (*op.operand_types, *op.result_types) == (types.INT,) * 3 and op.results:
        op.results[0].replace_all_uses_with(b.call("remainder.int", *op.operands)[0])
        Rewriter.erase_op(op)


@rewrites("to.dtype")
def _to_integers(b: TorchBuilder, op: TorchOp) -> None:
    """torch-mlir may name a quantized type, where the result is of that type's integers."""
    if isinstance(code := producer(op.operands[1]), ConstantOp):
        for quantized, dtype in STORAGE.items():
            is_declared = [x.dtype for x in _tensors(op.result_types)] == [dtype]
            if is_declared and code.attribute_arguments() == [quantized.code]:
                op.operands[1] = b.operand(dtype)


@rewrites("mm")
def _product_of_bytes(b: TorchBuilder, op: TorchOp) -> None:
    """torch-mlir spells `_int_mm` as an `mm` whose result is wider than its operands."""
    dtypes = [x.dtype for x in _tensors([*op.operand_types, *op.result_types])]
    if dtypes in ([INT8, INT8, INT32], [UINT8, INT8, INT32]):
        [sums] = b.call("_int_mm", *op.operands, results=op.result_types)
        op.results[0].replace_all_uses_with(sums)
        Rewriter.erase_op(op)


def _correct_dtype(x: SSAValue, dtype: DType) -> None:
    if isinstance(x.type, types.ValueTensorType) and x.type.data.dtype not in (None, dtype):
        corrected = types.ValueTensorType(x.type.data._replace(dtype=dtype))
        Rewriter.replace_value_with_new_type(x, corrected)


@rewrites("bincount")
def _counts(b: TorchBuilder, op: TorchOp) -> None:
    """Older releases of PyTorch declare counts in the dtype of what is counted."""
    x, weights = (any_value_of(operand.type) for operand in op.operands[:2])
    _correct_dtype(op.results[0], dtype_of_counts(x, weights))


@rewrites("quantized_decomposed.choose_qparams_per_token")
def _scales_of_tokens(b: TorchBuilder, op: TorchOp) -> None:
    """PyTorch declares float64 and int64, but gives the input's dtype, or float32 for float16."""
    for x in _tensors(op.operand_types):
        for result in op.results:
            _correct_dtype(result, FLOAT32 if x.dtype is FLOAT16 else known_dtype(x))


@rewrites(*(name for name, record in OPS.items() if record.gives_statistics))
def _statistics(b: TorchBuilder, op: TorchOp) -> None:
    """For a 16-bit input with float32 parameters, PyTorch declares other dtypes than it gives."""
    if "batch_norm" in op.target and "backward" not in op.target:
        _statistics_in_eval_mode(b, op)
    is_wide = any_value_of(op.operands[0].type).dtype in (FLOAT32, FLOAT64)
    waiting: list[SSAValue] = [] if is_wide else list(op.results)
    while waiting:
        if isinstance((x := waiting.pop()).type, types.ValueTensorType):
            users = (use.operation for use in x.uses)
            waiting += (u.results[0] for u in users if getattr(u, "target", "") in _SAME_TENSOR)
            unknown = types.ValueTensorType(x.type.data._replace(dtype=None))
            Rewriter.replace_value_with_new_type(x, unknown)


def _statistics_in_eval_mode(b: TorchBuilder, op: TorchOp) -> None:
    """They are empty on the CPU. On a GPU they are the running mean and reciprocal deviation."""
    given = dict(zip((x.name for x in SCHEMAS[op.target].parameters), op.operands))
    if "training" in given:
        flag = producer(given["training"])
        if not isinstance(flag, ConstantOp) or any(flag.attribute_arguments()):
            return
    for result, name in zip(op.results[1:], ("running_mean", "running_var")):
        own, like = any_value_of(result.type), [result.type]
        if name in given and isinstance(own, TensorMeta) and own.shape not in (None, (0,)):
            [x] = b.call("_to_copy", given[name], own.dtype, *[None] * 3, False, None, results=like)
            if name == "running_var":
                [x] = b.call("add.Scalar", x, given["eps"], 1, results=like)
                [x] = b.call("rsqrt", x, results=like)
            _stand_in_for(result, x)


@rewrites("log_sigmoid_forward")
def _buffer_on_a_gpu(b: TorchBuilder, op: TorchOp) -> None:
    """There it is empty."""
    if isinstance(x := any_value_of(op.results[1].type), TensorMeta) and x.shape == (0,):
        _stand_in_for(op.results[1], b.empty(1, known_dtype(x)))


def _stand_in_for(result: SSAValue, x: SSAValue) -> None:
    result.replace_all_uses_with(x)
    Rewriter.replace_value_with_new_type(result, types.ANY_TENSOR)


@rewrites("_unique", "_unique2", "unique_dim", "unique_dim_consecutive", "unique_consecutive")
def _positions_and_counts(b: TorchBuilder, op: TorchOp) -> None:
    for result in op.results[1:]:
        _correct_dtype(result, INT64)
    _without_idle_results(b, op)


@rewrites(*(name for name, record in OPS.items() if record.for_backward))
def _without_idle_results(b: TorchBuilder, op: TorchOp) -> None:
    """Forgets the types of unused results, whose sizes vary between devices and releases."""
    for result in op.results[1:]:
        if result.first_use is None:
            Rewriter.replace_value_with_new_type(result, types.ANY_TENSOR)
        else:
            is_hidden = result.index in OPS[op.target].for_backward
            require(not is_hidden, f"result {result.index} serves gradients, and is not supported")
