"""Functions: finding the entry point, and the attributes of arguments and results."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from xdsl.dialects.builtin import (
    ArrayAttr,
    DenseArrayBase,
    DictionaryAttr,
    ModuleOp,
    StringAttr,
    UnitAttr,
    i64,
)
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.dialects.scf import ExecuteRegionOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from torchloom.base.errors import CompileError
from torchloom.dialects.dataflow import yielded
from torchloom.dialects.locations import diagnostic
from torchloom.dialects.loom import NAME, ORDER, PREPARE
from torchloom.shape_lib.indices import Order

Attributes = Mapping[str, Attribute]

# The regions of these dialects' ops compute one element, and belong to the op that has them.
_HAVE_SCALAR_BODIES = ("linalg.", "loom.", "tensor.")


def functions(module: ModuleOp) -> list[FuncOp]:
    return [op for op in module.ops if isinstance(op, FuncOp) and not op.is_declaration]


def preparation(module: ModuleOp) -> FuncOp | None:
    return next((f for f in functions(module) if f.sym_name.data == PREPARE), None)


def nested_blocks(parent: Operation) -> Iterator[Block]:
    """The blocks within a function or a control-flow op, outermost first. No scalar bodies."""
    for block in own_blocks(parent):
        yield block
        for op in block.ops:
            if op.regions:
                yield from nested_blocks(op)


def nested_ops(parent: Operation) -> list[Operation]:
    """The ops within a function or a control-flow op, in the order of the text.

    This enters branches and loops, but not scalar bodies such as that of a `linalg.generic`.
    It is a list, so the caller may insert and erase ops while it iterates.
    """
    ops = []
    for block in own_blocks(parent):
        for op in block.ops:
            ops.append(op)
            if op.regions:
                ops += nested_ops(op)
    return ops


def ops_outside_kernels(parent: Operation) -> list[Operation]:
    """As `nested_ops`, but without the ops within kernels."""
    return [op for op in nested_ops(parent) if not isinstance(op.parent_op(), ExecuteRegionOp)]


def own_blocks(op: Operation) -> list[Block]:
    """The blocks of the regions of `op` itself, unless they are scalar bodies."""
    if op.name.startswith(_HAVE_SCALAR_BODIES):
        return []
    return [block for region in op.regions for block in region.blocks]


def crosses_a_region(op: Operation) -> bool:
    """Whether the operands of `op` go into or out of a branch or a loop, which pins their types."""
    return bool(op.regions) or (op.next_op is None and not isinstance(op.parent_op(), FuncOp))


def has_torch(function: FuncOp) -> bool:
    """Whether `function` is at the torch level."""
    types = (*function.function_type.inputs, *function.function_type.outputs)
    return any(x.name.startswith("torch.") for x in (*types, *function.body.ops))


def is_public(function: FuncOp) -> bool:
    return function.sym_visibility is None or function.sym_visibility.data == "public"


def entry_function(module: ModuleOp) -> FuncOp:
    """`@main`, or else the only public function that no other calls."""
    public = {f.sym_name.data: f for f in functions(module) if is_public(f)}
    if "main" in public or len(public) == 1:
        return public.get("main") or public.popitem()[1]
    called = {op.callee.string_value() for op in module.walk() if isinstance(op, CallOp)}
    if len(roots := [name for name in public if name not in called]) != 1:
        found = ", ".join(f"@{name}" for name in roots) or "none"
        message = f"expected @main or a single public function that none calls, but found {found}"
        raise CompileError(diagnostic(module, message))
    return public[roots[0]]


def returned(function: FuncOp) -> Sequence[SSAValue]:
    return yielded(function)


def argument_attributes(function: FuncOp) -> list[Attributes]:
    return _unpack(function.arg_attrs, len(function.function_type.inputs))


def result_attributes(function: FuncOp) -> list[Attributes]:
    return _unpack(function.res_attrs, len(function.function_type.outputs))


def argument_names(function: FuncOp) -> list[str]:
    names = (attributes.get(NAME) for attributes in argument_attributes(function))
    return [x.data if isinstance(x, StringAttr) else f"arg{n}" for n, x in enumerate(names)]


def name_arguments(function: FuncOp, names: Sequence[str]) -> None:
    named = zip(argument_attributes(function), names, strict=True)
    function.arg_attrs = _pack([{NAME: StringAttr(name), **own} for own, name in named])


def mark_arguments(function: FuncOp, key: str, marked: Container[SSAValue]) -> None:
    """Gives the `marked` arguments a unit attribute, and takes it from the others."""
    others = ({k: v for k, v in own.items() if k != key} for own in argument_attributes(function))
    function.arg_attrs = _pack(
        [own | {key: UnitAttr()} if x in marked else own for x, own in zip(function.args, others)]
    )


def _unpack(dictionaries: Iterable[DictionaryAttr] | None, count: int) -> list[Attributes]:
    return [entry.data for entry in dictionaries] if dictionaries else [{}] * count


def _pack(attributes: Sequence[Attributes]) -> ArrayAttr[DictionaryAttr] | None:
    return ArrayAttr(map(DictionaryAttr, attributes)) if any(attributes) else None


def create_function(
    name: str,
    body: Block,
    arguments: Sequence[Attributes] = (),
    results: Sequence[Attributes] = (),
    visibility: str | None = None,
) -> FuncOp:
    """A function around a finished block, whose type follows from that block."""
    assert body.last_op is not None
    signature = (body.arg_types, body.last_op.operand_types)
    return FuncOp(
        name,
        signature,
        Region(body),
        visibility,
        arg_attrs=_pack(arguments),
        res_attrs=_pack(results),
    )


def replace_function(
    old: FuncOp, body: Block, arguments: Sequence[Attributes], results: Sequence[Attributes]
) -> FuncOp:
    new = create_function(
        old.sym_name.data, body, arguments, results, None if is_public(old) else "private"
    )
    new.location = old.location
    assert old.parent is not None
    old.parent.insert_op_before(new, old)
    old.detach()
    return new


def order_attribute(order: Order) -> dict[str, Attribute]:
    return {} if list(order) == sorted(order) else {ORDER: DenseArrayBase.from_list(i64, order)}


def set_row_major(function: FuncOp) -> None:
    """Has the function take and give row-major tensors, whatever the examples were."""
    function.arg_attrs, function.res_attrs = (
        _pack([{key: value for key, value in own.items() if key != ORDER} for own in side])
        for side in (argument_attributes(function), result_attributes(function))
    )


def order_of(attributes: Attributes, rank: int) -> Order:
    if (attribute := attributes.get(ORDER)) is None:
        return tuple(range(rank))
    order = tuple(attribute.get_values()) if isinstance(attribute, DenseArrayBase) else ()
    if sorted(order) != list(range(rank)):
        raise CompileError(f"{ORDER} must list the {rank} axes, but is {attribute}")
    return order
