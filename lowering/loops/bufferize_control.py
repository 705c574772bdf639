"""A tensor passes through a branch or a loop as its memory and its dynamic sizes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from xdsl.dialects import scf
from xdsl.dialects.builtin import IndexType
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from torchloom.dialects.builtin_types import INDEX, dtype_of, memref_type, sizes_of
from torchloom.dialects.control import ControlFlow, Slot
from torchloom.dialects.dataflow import is_tensor
from torchloom.lowering.loops.elements import Elements
from torchloom.lowering.loops.memory import Buffer, as_storage
from torchloom.lowering.loops.placement import unplanned
from torchloom.lowering.loops.storages import Storages
from torchloom.shape_lib.symbolic import Symbol, product


def _passed_types(values: Sequence[SSAValue]) -> list[Attribute]:
    types: list[Attribute] = []
    for x in values:
        if is_tensor(x):
            sizes: Any = sizes_of(x.type)
            count = Symbol() if None in sizes else product(sizes)
            types += [memref_type([count], dtype_of(x.type)), *[IndexType()] * sizes.count(None)]
        else:
            types.append(x.type)
    return types


class ControlBufferizer:
    """Rewrites branches and loops. It leaves the ops within them to `convert_inner`."""

    def __init__(
        self, storages: Storages, elements: Elements, convert_inner: Callable[[Operation], None]
    ) -> None:
        self.storages, self.elements, self.convert_inner = storages, elements, convert_inner
        self.b, self.placement, self.buffers = storages.b, storages.placement, storages.buffers

    def convert(self, op: ControlFlow) -> None:
        b, written = self.b, list(filter(self.placement.is_written_by_sides, op.results))
        for x in written:
            self.storages.reserve(x, self.placement.indexing.shape(x))
        passing = [x for x in op.results if x not in written]
        operands, regions = list(self._passed_on(op)), list(map(self._converted, op.regions))
        types = _passed_types(passing)
        made = b.add(type(op).create(operands=operands, result_types=types, regions=regions))
        self._receive(passing, made.results)
        self.buffers.update({x: self.storages.buffer(x) for x in written})

    def end_region(self, op: scf.YieldOp | scf.ConditionOp) -> None:
        self.b.add(type(op).create(operands=list(self._passed_on(op))))

    def _converted(self, old: Region) -> Region:
        new = Region()
        for block in old.blocks:
            new.add_block(Block(arg_types=_passed_types(block.args)))
            with self.b.region(new.block):
                self._receive(block.args, new.block.args)
                for op in block.ops:
                    self.convert_inner(op)
        return new

    def _passed_on(self, op: Operation) -> Iterator[SSAValue]:
        b, placement = self.b, self.placement
        for position, x in enumerate(op.operands):
            if not is_tensor(x):
                yield b.value(self.elements.scalars[x], dtype_of(x.type)).ssa
                continue
            passage = placement.passages.get(slot := Slot(op, position))
            if passage and placement.slots.get(x) != slot:
                raise unplanned(op)
            if not (passage and placement.is_written_by_sides(passage.values[0])):
                yield self.buffers[x].storage.ssa
                yield from (b.value(size, INDEX).ssa for size in placement.dynamic_sizes(x))

    def _receive(self, olds: Sequence[SSAValue], news: Sequence[SSAValue]) -> None:
        b, received = self.b, iter(news)
        for x in olds:
            if not is_tensor(x):
                self.elements.scalars[x] = b.wrap(next(received))
                self.elements.keep_symbols([x])
                continue
            storage = as_storage(b, next(received), dtype_of(x.type))
            self.buffers[x] = Buffer.within(storage, self.placement.layouts[x])
            for size, given in zip(self.placement.dynamic_sizes(x), received):
                if not b.is_bound(size):
                    b.bind(size, b.wrap(given))
