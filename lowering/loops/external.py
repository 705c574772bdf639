"""Which layouts a library reads in place, and the call of it on buffers."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, i64

from torchloom.dialects.builtin_types import INDEX, dtype_of, memref_type
from torchloom.dialects.loom_external import ExternalCallOp, ExternalOp
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.loops.memory import Buffer, Layout, as_storage
from torchloom.runtime.external import FUNCTIONS, Function
from torchloom.shape_lib.indices import Shape, strides_of
from torchloom.shape_lib.symbolic import Dim, product, surely

_ALIGNMENT = 8  # Elements. The fused kernels of attention refuse rows that start elsewhere.


def _tidy_strides(layout: Layout) -> Shape:
    """PyTorch guesses a memory format from all strides, also from those of axes of size 1."""
    axes = zip(layout.shape, layout.strides, strides_of(layout.shape))
    return tuple(dense if size == 1 else own for size, own, dense in axes)


def reads_in_place(op: ExternalOp, layout: Layout) -> bool:
    strides, function = _tidy_strides(layout), FUNCTIONS[op.function.data]
    if layout.offset % _ALIGNMENT != 0:
        return False
    if strides == strides_of(layout.shape):
        return True
    steps = [stride for stride, size in zip(strides, layout.shape) if size != 1 and stride != 1]
    are_fit = all(_is_fit(step, function) for step in steps)
    return len(strides) > 1 and are_fit and any(strides[n] == 1 for n in function.strided_axes)


def _is_fit(stride: Dim, function: Function) -> bool:
    is_allowed = function.takes_expanded or stride != 0
    return is_allowed and surely(stride >= 0) and stride % _ALIGNMENT == 0


def call_library(b: Builder, op: ExternalOp, inputs: Sequence[Buffer], result: Layout) -> Buffer:
    numbers = []
    for layout, axes in zip((*inputs, result), op.axes):
        strides = _tidy_strides(layout)
        numbers += [layout.offset, *(layout.shape[n] for n in axes), *(strides[n] for n in axes)]
    dtype = dtype_of(op.result.type)
    call = ExternalCallOp(
        operands=[[x.storage.ssa for x in inputs], [b.value(n, INDEX).ssa for n in numbers]],
        result_types=[memref_type([product(result.shape)], dtype)],
        properties={
            "function": op.function,
            "options": op.options,
            "ranks": ArrayAttr(IntegerAttr(len(axes), i64) for axes in op.axes),
        },
    )
    return Buffer.within(as_storage(b, b.add(call).results[0], dtype), result)
