"""Calls of a GPU's libraries, on tensors and on buffers. `runtime/external.py` makes them."""

from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import (
    ArrayAttr,
    BoolAttr,
    DenseArrayBase,
    DictionaryAttr,
    FloatAttr,
    IndexType,
    IntegerAttr,
    MemRefType,
    StringAttr,
    TensorType,
    f64,
    i1,
    i64,
)
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    var_operand_def,
)
from xdsl.utils.exceptions import VerifyException

from torchloom.dialects.builtin_types import dtype_of, sizes_of
from torchloom.runtime.external import FUNCTIONS
from torchloom.shape_lib.indices import Order, inverse


def _as_attribute(value: Any) -> Attribute:
    if isinstance(value, bool):
        return BoolAttr.from_bool(value)
    if isinstance(value, int | float):
        return IntegerAttr(value, i64) if isinstance(value, int) else FloatAttr(value, f64)
    return DenseArrayBase.from_list(i64, value)


def _as_python(attribute: Attribute) -> Any:
    if isinstance(attribute, DenseArrayBase):
        return list(attribute.get_values())
    if not isinstance(attribute, IntegerAttr | FloatAttr):
        raise VerifyException(f"needs numbers or arrays as options, but has {attribute}")
    return bool(attribute.value.data) if attribute.type == i1 else attribute.value.data


class _Call(IRDLOperation):
    function = prop_def(StringAttr)
    options = prop_def(DictionaryAttr)

    @property
    def keywords(self) -> dict[str, Any]:
        return {name: _as_python(value) for name, value in self.options.data.items()}

    def _verify_call(self, arguments: int) -> None:
        if (function := FUNCTIONS.get(self.function.data)) is None:
            raise VerifyException(f"must call one of {', '.join(FUNCTIONS)}")
        if arguments not in function.tensors or set(self.keywords) != set(function.options):
            counts, names = " or ".join(map(str, function.tensors)), list(function.options)
            raise VerifyException(f"needs {counts} tensors, and the options {names}")
        if not dtype_of(self.results[0].type).is_float:
            raise VerifyException("needs a result of floats")


@irdl_op_definition
class ExternalOp(_Call):
    """A convolution, a matrix product or attention, which PyTorch leaves to cuDNN or cuBLAS.

    Each tensor has its axes in the order that the library likes in memory. `orders` says which of
    PyTorch's axes those are, for each input and then for the result.
    """

    name = "loom.external"
    inputs = var_operand_def(TensorType)
    output = operand_def(TensorType)
    result = result_def(TensorType)
    orders = prop_def(ArrayAttr[DenseArrayBase])
    assembly_format = (
        "$function $options `orders` $orders `ins` `(` $inputs `:` type($inputs) `)`"
        " `outs` `(` $output `:` type($output) `)` attr-dict `->` type($result)"
    )

    @classmethod
    def of(
        cls,
        function: str,
        options: Mapping[str, Any],
        operands: Sequence[SSAValue],
        orders: Sequence[Order],
    ) -> "ExternalOp":
        properties: dict[str, Attribute] = {
            "function": StringAttr(function),
            "options": DictionaryAttr({k: _as_attribute(v) for k, v in options.items()}),
            "orders": ArrayAttr(map(_as_attribute, orders)),
        }
        return cls.create(
            operands=operands, result_types=[operands[-1].type], properties=properties
        )

    @property
    def axes(self) -> list[Order]:
        """For each tensor: where each of PyTorch's axes is in it."""
        return [inverse(_as_python(order)) for order in self.orders]

    def verify_(self) -> None:
        self._verify_call(len(self.inputs))
        ranks = [list(range(len(sizes_of(x.type)))) for x in self.operands]
        if [sorted(_as_python(order)) for order in self.orders] != ranks:
            raise VerifyException("needs an order of the axes of each operand")
        if self.output.type != self.result.type:
            raise VerifyException("needs a result like its output")


@irdl_op_definition
class ExternalCallOp(_Call):
    """A `loom.external` on flat buffers. The library allocates the result.

    `layouts` has the offset, the sizes and the strides of each input, and then of the result.
    """

    name = "loom.external_call"
    inputs = var_operand_def(MemRefType)
    layouts = var_operand_def(IndexType)
    result = result_def(MemRefType)
    ranks = prop_def(ArrayAttr[IntegerAttr])
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    assembly_format = (
        "$function $options `ranks` $ranks `ins` `(` $inputs `:` type($inputs) `)`"
        " `layouts` `(` $layouts `)` attr-dict `->` type($result)"
    )

    @property
    def description(self) -> dict[str, Any]:
        """What the runtime needs besides addresses and layouts."""
        return {
            "function": self.function.data,
            "options": self.keywords,
            "dtypes": [dtype_of(x.type).name for x in (*self.inputs, self.result)],
            "ranks": list(map(_as_python, self.ranks)),
        }

    def verify_(self) -> None:
        self._verify_call(len(self.inputs))
        ranks = list(map(_as_python, self.ranks))
        if len(ranks) != len(self.inputs) + 1 or len(self.layouts) != len(ranks) + 2 * sum(ranks):
            raise VerifyException("needs a rank and a layout for each input, and for the result")
