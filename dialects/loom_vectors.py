"""The loom ops on vectors and threads. They appear in loops, where upstream dialects lack them."""

from typing import ClassVar

from xdsl.dialects.builtin import (
    I64,
    IndexType,
    IntegerAttr,
    IntegerType,
    MemRefType,
    TensorType,
    UnitAttr,
    VectorType,
    i32,
)
from xdsl.irdl import (
    AnyAttr,
    IRDLOperation,
    VarConstraint,
    base,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
)
from xdsl.utils.exceptions import VerifyException

from torchloom.dialects.builtin_types import dtype_of, lanes_of, sizes_of
from torchloom.shape_lib.dtypes import INT8, INT16, INT32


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
class DotOp(IRDLOperation):
    """Adds to each of the `sums` the dot product of the `inputs` and its own run of `weights`.

    The inputs are four of `i8`, or two of `i16`. They are signed unless marked `unsigned`.
    The weights are signed, and no wider. Nothing saturates. The mark `pairs_fit` promises that
    the first two products add up to a number of 16 bits, and so do the last two.

    A single sum is a scalar. It takes four unsigned bytes, and weights of `i16`.
    """

    name = "loom.dot"
    T: ClassVar = VarConstraint("T", base(VectorType) | base(IntegerType))
    sums = operand_def(T)
    inputs = operand_def(VectorType)
    weights = operand_def(VectorType)
    result = result_def(T)
    unsigned = opt_prop_def(UnitAttr)
    pairs_fit = opt_prop_def(UnitAttr)
    assembly_format = (
        "(`unsigned` $unsigned^)? (`pairs_fit` $pairs_fit^)? $sums `,` $inputs `,` $weights"
        " attr-dict `:` type($result) `,` type($inputs) `,` type($weights)"
    )

    @property
    def depth(self) -> int:
        return lanes_of(self.inputs.type)

    def verify_(self) -> None:
        count, inputs = lanes_of(self.sums.type), (self.depth, dtype_of(self.inputs.type))
        if self.sums.type == i32:
            weights = lanes_of(self.weights.type), dtype_of(self.weights.type)
            if (inputs, weights) != ((4, INT8), (4, INT16)) or not self.unsigned:
                raise VerifyException("needs four unsigned bytes and four of i16, for a single sum")
            return
        if dtype_of(self.sums.type) is not INT32 or count < 2 or count.bit_count() > 1:
            raise VerifyException("needs sums of i32, whose number is a power of two above 1")
        if inputs not in ((4, INT8), (2, INT16)):
            raise VerifyException("needs four inputs of i8, or two of i16")
        if lanes_of(self.weights.type) != count * self.depth:
            raise VerifyException("needs a weight for each sum and input")
        if dtype_of(self.weights.type) not in (INT8, inputs[1]):
            raise VerifyException("needs weights of i8, or of the inputs' type")
        if self.depth == 2 and (self.unsigned or self.pairs_fit):
            raise VerifyException("can have marks only with inputs of i8")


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


@irdl_op_definition
class ExchangeOp(IRDLOperation):
    """On a GPU: the `value` of the thread whose number differs in the one bit of `distance`.

    All threads of the block must take part.
    """

    name = "loom.exchange"
    T: ClassVar = VarConstraint("T", AnyAttr())
    value = operand_def(T)
    result = result_def(T)
    distance = prop_def(IntegerAttr[I64])
    assembly_format = "$value `distance` $distance attr-dict `:` type($result)"

    def verify_(self) -> None:
        if self.distance.value.data not in [1 << n for n in range(10)]:
            raise VerifyException("needs a distance that is a power of two up to 512")
        if isinstance(self.value.type, MemRefType | TensorType):
            raise VerifyException("needs a number or a vector")
