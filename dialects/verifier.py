"""Verifies a module of any level: xDSL's checks, and those that it lacks."""

import math
from collections.abc import Callable, Sequence

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ShapedType, TensorType, i8, i16
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.traits import IsolatedFromAbove, IsTerminator
from xdsl.utils.exceptions import VerifyException

from torchloom.base.errors import CompileError
from torchloom.dialects.builtin_types import sizes_of
from torchloom.dialects.dataflow import yielded
from torchloom.dialects.functions import (
    argument_attributes,
    argument_names,
    is_public,
    result_attributes,
)
from torchloom.dialects.indexing import enclosing_generic
from torchloom.dialects.locations import blaming, op_diagnostic
from torchloom.dialects.loom import PREPARE, SCALAR, UNSIGNED
from torchloom.dialects.plans import PLAN, PlanAttr
from torchloom.dialects.upstream import integer_property


def verify(op: Operation, visible: set[SSAValue] | None = None) -> None:
    """Raises a `CompileError` at the first op that is malformed."""
    if visible is None or (op.regions and op.has_trait(IsolatedFromAbove)):
        visible = set()
    try:
        _expect(visible.issuperset(op.operands), "uses a value that is not defined before it")
        for region in op.regions:
            _expect(len(region.blocks) <= 1, "must have a single block in each region")
            for block in region.blocks:
                _verify_block(op, block.args, list(block.ops), visible)
        with blaming(op):
            if isinstance(op, scf.WhileOp):  # xDSL's own check raises no `VerifyException`.
                _check_while(op)
            op.verify_()
            _check_plan(op)
            if check := _CHECKS.get(op.name):
                check(op)
    except VerifyException as error:
        message = " ".join(str(error).split())
        raise CompileError(op_diagnostic(op, f"op {message}")) from None


def _verify_block(
    parent: Operation, arguments: Sequence[SSAValue], ops: list[Operation], visible: set[SSAValue]
) -> None:
    visible.update(arguments)
    for op in ops:
        verify(op, visible)
        visible.update(op.results)
    visible.difference_update(arguments, *(op.results for op in ops))
    if parent.name != "builtin.module":
        _expect(bool(ops) and ops[-1].has_trait(IsTerminator), "must end with a terminator")


def require_addressable(sizes: Sequence[object]) -> None:
    """Offsets in bytes are 64-bit integers."""
    if math.prod(size for size in sizes if isinstance(size, int) and size) >= 2**60:
        shape = ", ".join(str(size) if isinstance(size, int) else "?" for size in sizes)
        raise CompileError(f"a tensor of shape [{shape}] is too large")


def _expect(condition: bool, message: str) -> None:
    if not condition:
        raise VerifyException(message)


def expect_types(actual: Sequence[Attribute], expected: Sequence[Attribute], what: str) -> None:
    if tuple(actual) != tuple(expected):
        have, want = (", ".join(map(str, types)) for types in (actual, expected))
        raise VerifyException(f"has {what} ({have}), but needs ({want})")


def _element_types(values: Sequence[SSAValue]) -> list[Attribute]:
    return [getattr(value.type, "element_type", value.type) for value in values]


def _check_plan(op: Operation) -> None:
    """A plan that no pass will see must not be dropped in silence."""
    for name, attribute in op.attributes.items():
        if isinstance(attribute, PlanAttr):
            _expect(name == PLAN, f"has a plan named '{name}', but its name must be '{PLAN}'")
            _expect(
                op.dialect_name() != "torch",
                "cannot have a plan; lower it first, and write the plan on its kernel",
            )


def _check_generic(op: Operation) -> None:
    assert isinstance(op, GenericOp)
    if op.results:
        expect_types(op.result_types, op.outputs.types, "results")


def _check_linalg_yield(op: Operation) -> None:
    if isinstance(parent := op.parent_op(), GenericOp):
        expect_types(op.operand_types, _element_types(parent.outputs), "operands")


def _check_scf_yield(op: Operation) -> None:
    parent = op.parent_op()
    if isinstance(parent, scf.ForOp | scf.IfOp | scf.ExecuteRegionOp):
        expect_types(op.operand_types, parent.result_types, "operands")
    elif isinstance(parent, scf.WhileOp):
        expect_types(op.operand_types, parent.operand_types, "operands")


def _check_while(op: Operation) -> None:
    ends = [region.block.last_op for region in op.regions]
    fits = isinstance(ends[0], scf.ConditionOp) and isinstance(ends[1], scf.YieldOp)
    _expect(fits, "needs regions that end in 'scf.condition' and 'scf.yield'")
    expect_types(op.regions[0].block.arg_types, op.operand_types, "a test with arguments")
    expect_types(op.regions[1].block.arg_types, op.result_types, "a body with arguments")
    expect_types([x.type for x in yielded(op)[1:]], op.result_types, "a test that passes on")


def _check_index(op: Operation) -> None:
    parent = enclosing_generic(op)
    loops = len(parent.iterator_types) if parent else 0
    _expect(0 <= integer_property(op, "dim") < loops, f"must name one of {loops} enclosing loops")


def _check_extract(op: Operation) -> None:
    source, *index = op.operands
    rank = len(sizes_of(source.type))
    _expect(len(index) == rank, f"needs {rank} indices, but has {len(index)}")
    expect_types(op.result_types, _element_types([source]), "results")


def _check_sizes(op: Operation) -> None:
    require_addressable(sizes := sizes_of(op.results[0].type))
    dynamic = sizes.count(None)
    _expect(isinstance(op.results[0].type, ShapedType), "must give a shaped type")
    _expect(len(op.operands) == dynamic, f"needs {dynamic} sizes, but has {len(op.operands)}")


def _check_function(op: Operation) -> None:
    assert isinstance(op, func.FuncOp)
    if not op.is_declaration:
        last = op.body.block.last_op
        _expect(isinstance(last, func.ReturnOp), "must end with a return")
    if op.sym_name.data == PREPARE:
        is_static = all(
            isinstance(x, TensorType) and None not in sizes_of(x) for x in op.function_type.outputs
        )
        _expect(
            is_static and not op.function_type.inputs,
            "must take nothing, and give only tensors of static sizes",
        )
        _expect(not op.is_declaration and not is_public(op), "must be private and have a body")
    names = argument_names(op)
    _expect(len(set(names)) == len(names), f"has two arguments of one name among {names}")
    types = (*op.function_type.inputs, *op.function_type.outputs)
    for type_, marks in zip(types, (*argument_attributes(op), *result_attributes(op))):
        require_addressable(sizes_of(type_))
        is_number = isinstance(type_, ShapedType) and not sizes_of(type_)
        is_narrow = getattr(type_, "element_type", None) in (i8, i16)
        for mark, fits in ((SCALAR, is_number), (UNSIGNED, is_narrow)):
            _expect(fits or mark not in marks, f"cannot have {mark} on {type_}")


_CHECKS: dict[str, Callable[[Operation], None]] = {
    "func.func": _check_function,
    "linalg.generic": _check_generic,
    "linalg.index": _check_index,
    "linalg.yield": _check_linalg_yield,
    "memref.alloc": _check_sizes,
    "scf.yield": _check_scf_yield,
    "tensor.empty": _check_sizes,
    "tensor.extract": _check_extract,
}
