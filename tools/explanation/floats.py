"""Finds the ops of a quantized model that have no integer form."""

from collections.abc import Iterator

from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Attribute, Operation, SSAValue

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.dataflow import captured, is_tensor, producer, yielded
from torchloom.dialects.functions import entry_function
from torchloom.dialects.indexing import reduced_loops
from torchloom.dialects.kernels import is_cheap, is_dequantizing, is_uniform
from torchloom.dialects.loom import ConvolutionOp


def ops_in_floats(module: ModuleOp) -> set[Attribute]:
    """The locations of those in kernels that sum up floats, or load or store them.

    Other kernels hold floats only in registers, between the integers that they read and write.
    """
    found: set[Attribute] = {
        op.location
        for kernel in entry_function(module).walk()
        if isinstance(kernel, scf.ExecuteRegionOp)
        for op in _float_ops(kernel)
    }
    products = (op for op in module.walk() if isinstance(op, ConvolutionOp))
    return found - {op.location for op in products if op.multiplies_bytes}


def _float_ops(kernel: scf.ExecuteRegionOp) -> Iterator[Operation]:
    ops = [op for op in kernel.region.ops if any(map(_is_float, op.results)) and _computes(op)]
    reads = (x for op in ops for x in captured(op) if _is_float(x) and _is_stored(x, kernel))
    writes = (x for x in yielded(kernel) if _is_float(x) and not is_dequantizing(producer(x)))
    if any(map(_reduces, ops)) or [*reads, *writes]:
        yield from ops


def _reduces(op: Operation) -> bool:
    return isinstance(op, ConvolutionOp) or (isinstance(op, GenericOp) and bool(reduced_loops(op)))


def _is_float(x: SSAValue) -> bool:
    return is_tensor(x) and dtype_of(x.type).is_float


def _computes(op: Operation) -> bool:
    return not (is_cheap(op) or is_dequantizing(op))


def _is_stored(x: SSAValue, kernel: Operation) -> bool:
    """Whether it is an argument or another kernel's result, and so not a weight."""
    source = producer(x)
    is_weight = source is not None and (source.name == "arith.constant" or is_uniform(source))
    return not is_weight and (source is None or source.parent_op() is not kernel)
