"""Cuts a block into units that can be compared with those of another trace, and moved."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from xdsl.ir import Block, Operation, SSAValue

from torchloom.dialects import torch_types as types
from torchloom.dialects.torch_ops import ConstantOp


def _is_list(x: SSAValue) -> bool:
    return isinstance(x.type, types.ListType)


@dataclass(eq=False)
class Unit:
    """An op, with those that build or unpack its lists. No list can leave a `prim.If`."""

    ops: list[Operation]
    # Each place where it reads a value from outside: an op, and the number of its operand.
    reads: list[tuple[Operation, int]] = field(default_factory=list)
    structure: Hashable = None  # all that it does, but for what it reads and the types it gives

    def __post_init__(self) -> None:
        inner: dict[SSAValue, int] = {}
        parts: list[Hashable] = []
        results = set(self.results)
        for op in (nested for x in self.ops for nested in x.walk()):
            self.reads += [(op, n) for n, x in enumerate(op.operands) if x not in inner]
            blocks = [block for region in op.regions for block in region.blocks]
            defined = [*op.results, *(x for block in blocks for x in block.args)]
            # The text of a float tells 0.0 from -0.0.
            payload = repr(op.attribute_arguments()) if isinstance(op, ConstantOp) else None
            parts += [op.name, payload, *op.properties.items(), *op.attributes.items()]
            parts += [tuple(inner.get(x) for x in op.operands), tuple(len(x.ops) for x in blocks)]
            parts.append(tuple(None if x in results else x.type for x in defined))
            inner |= {x: n for n, x in enumerate(defined, len(inner))}
        self.structure = tuple(parts)

    @property
    def operands(self) -> list[SSAValue]:
        return [op.operands[n] for op, n in self.reads]

    @property
    def results(self) -> list[SSAValue]:
        return [x for op in self.ops for x in op.results if not _is_list(x)]

    @property
    def last(self) -> Operation:
        return self.ops[-1]


def take_units(block: Block) -> list[Unit]:
    """Empties the block. A list has one reader, as the importer builds it."""
    ops = list(block.ops)
    for op in ops:
        op.detach()

    def with_lists(op: Operation) -> Iterator[Operation]:
        for x in filter(_is_list, op.operands):
            assert isinstance(x.owner, Operation)
            yield from with_lists(x.owner)
        yield op

    return [Unit(list(with_lists(op))) for op in ops if not any(map(_is_list, op.results))]
