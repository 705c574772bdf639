"""Removes torch ops that change nothing, such as a reshape to the same shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from torchloom.dialects.functions import functions
from torchloom.dialects.torch_ops import TorchOp
from torchloom.passes.inference import Inference, is_known
from torchloom.shape_lib.meta import TensorMeta, deferred_requirements
from torchloom.shape_lib.symbolic import Dim


def _in_order(dims: Sequence[Dim]) -> bool:
    return all(dim in (axis, axis - len(dims)) for axis, dim in enumerate(dims))


# Given that the result is shaped and typed as the input is: do the other arguments leave it alone?
_KEEPS_ELEMENTS: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(
        (
            *("view", "reshape", "_unsafe_view", "flatten.using_ints", "expand", "slice.Tensor"),
            *("squeeze", "squeeze.dim", "squeeze.dims", "_to_copy", "tensor_static_info_cast"),
        ),
        lambda *_: True,
    ),
    "permute": _in_order,
    "constant_pad_nd": lambda pad, _: all(margin == 0 for margin in pad),
    "mul.Scalar": lambda factor: factor == 1,
    "div.Scalar": lambda divisor: divisor == 1,
}


@dataclass(frozen=True)
class Canonicalize(ModulePass):
    """Removes views, casts, pads and products that give back their input."""

    name = "canonicalize"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for function in functions(module):
            known = Inference(function)
            for op in [op for op in function.body.ops if isinstance(op, TorchOp)]:
                with deferred_requirements() as checks:
                    results = known.visit(op)
                if (
                    op.target in _KEEPS_ELEMENTS
                    and not checks
                    and _is_identity(op, known, results[0])
                ):
                    op.results[0].replace_all_uses_with(op.operands[0])
                    function.body.block.erase_op(op)


def _is_identity(op: TorchOp, known: Inference, result: Any) -> bool:
    x, *arguments = known.arguments(op)
    is_alike = isinstance(x, TensorMeta) and x == result and x.is_complete
    is_plain = is_alike and op.operands[0].type == op.results[0].type and is_known(arguments)
    return is_plain and _KEEPS_ELEMENTS[op.target](*arguments)
