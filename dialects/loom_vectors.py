"""The loom ops on vectors. They appear in loops, where the vector dialect lacks them."""

from typing import ClassVar

from xdsl.dialects.builtin import (
    I64,
    IndexType,
    IntegerAttr,
    MemRefType,
    VectorType,
)
from xdsl.irdl import (
    IRDLOperation,
    VarConstraint,
    base,
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
)
from xdsl.utils.exceptions import VerifyException

from torchloom.dialects.builtin_types import dtype_of, lanes_of, sizes_of


@irdl_op_definition
class PermuteOp(IRDLOperation):
    """A shuffle whose indices are values.

    The lanes form groups of `group`. Each lane of the result is picked from its own group of
    `table`, at its index modulo `group`. For bytes, a negative index gives zero, and one above the
    group gives any value.
    """

    name = "loom.permute"
    T: ClassVar = VarConstraint("T", base(VectorType))
    table = operand_def(T)
    indices = operand_def(VectorType)
    result = result_def(T)
    group = prop_def(IntegerAttr[I64])
    assembly_format = (
        "$table `[` $indices `]` `group` $group attr-dict `:` type($result) `,` type($indices)"
    )

    def verify_(self) -> None:
        lanes, group, picks = lanes_of(self.table.type), self.group.value.data, self.indices.type
        if group < 1 or group.bit_count() > 1 or lanes % group:
            raise VerifyException("needs a group that is a power of two, and divides the lanes")
        is_alike = (lanes_of(picks), dtype_of(picks).bits) == (
            lanes,
            dtype_of(self.table.type).bits,
        )
        if not is_alike or dtype_of(picks).is_float:
            raise VerifyException("needs an integer of the table's width for each lane")


@irdl_op_definition
class GatherRunsOp(IRDLOperation):
    """As `vector.gather`, but each offset gives a run of adjacent elements."""

    name = "loom.gather_runs"
    source = operand_def(MemRefType)
    start = operand_def(IndexType)
    offsets = operand_def(VectorType)
    result = result_def(VectorType)
    assembly_format = (
        "$source `[` $start `]` ` ` `[` $offsets `]` attr-dict `:`"
        " type($source) `,` type($offsets) `into` type($result)"
    )

    def verify_(self) -> None:
        dtype, offsets = dtype_of(self.result.type), self.offsets.type
        run, rest = divmod(lanes_of(self.result.type), lanes_of(offsets))
        is_alike = dtype_of(self.source.type) is dtype and len(sizes_of(self.source.type)) == 1
        if not is_alike or dtype_of(offsets).is_float:
            raise VerifyException("needs a flat memref of the result's elements, and integers")
        if rest or run * dtype.bits not in (16, 32, 64) or dtype.bits < 8:
            raise VerifyException("needs a run of 2, 4 or 8 bytes for each offset")
