"""What the functions of a module share: the frame's slots, the messages and the declarations."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects import memref
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, MemRefType, ModuleOp
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import SSAValue

from torchloom.base.errors import CompileError
from torchloom.base.target import BYTE_DOTS, Target
from torchloom.dialects.builtin_types import array_of, dtype_of, free_strides, sizes_of
from torchloom.dialects.functions import (
    entry_function,
    functions,
    preparation,
    returned,
)
from torchloom.dialects.locations import op_diagnostic
from torchloom.runtime import abi
from torchloom.runtime.memory import aligned

KERNEL = "kernel"


class Part(NamedTuple):
    """An LLVM module for one function. A callee is `KERNEL` there, so equal code is equal text."""

    function: FuncOp
    name: str
    text: str
    runs_once: bool


class ModuleEmitter:
    """Emits all functions into one `text`, or else each into one of `parts`."""

    header_words = abi.HEADER_WORDS

    def __init__(
        self,
        module: ModuleOp,
        target: Target,
        emitter: Callable[[Any], Any],
        in_parts: bool = False,
    ) -> None:
        self.in_parts, self.parts = in_parts, list[Part]()
        self.target, self.entry = target, entry_function(module)
        self.declarations: dict[str, str] = {}
        self.definitions: list[str] = []
        self.metadata: list[str] = []
        self.messages: list[str] = []
        self.words = self.header_words
        self.slots: dict[SSAValue, int] = {x: self.new_slot(x) for x in self.entry.args}
        self.buffers: list[int] = []
        self.scratch = self.new_buffer()
        self.watched = self.new_word()  # counts the calls that `abi.WATCH` is told of
        self.globals: dict[str, int] = {}  # the slot of each
        self.constants: list[abi.Constant] = []
        self.prepared: list[abi.Prepared] = []
        self.read_once: list[int] = []
        self._only_once: set[str] = set()
        if once := preparation(module):
            self._only_once = _symbols_used_by(once, module) - _symbols_used_by(self.entry, module)
        self._place_globals(module, once)
        outputs = returned(self.entry)
        if len(set(outputs)) < len(outputs) or not all(
            isinstance(x.owner, memref.AllocOp) for x in outputs
        ):
            raise CompileError(op_diagnostic(self.entry, "must return buffers that it allocates"))
        self.slots |= {x: self.new_slot(x) for x in outputs}
        callees = [
            f
            for f in functions(module)
            if f not in (self.entry, once) and not f.function_type.outputs
        ]
        self.names = {f.sym_name.data: _symbol(f.sym_name.data, n) for n, f in enumerate(callees)}
        emitter(self).entry(self.entry)
        self._end_function(self.entry, abi.ENTRY)
        if once:
            emitter(self).preparation(once)
            self._end_function(once, abi.PREPARE)
        for function in callees:
            name = self.names[function.sym_name.data]
            emitter(self).callee(KERNEL if in_parts else name, function.body.block)
            self._end_function(function, name)

    def _place_globals(self, module: ModuleOp, once: FuncOp | None) -> None:
        """Globals that share their data share a slot. `once` and the entry may read one weight."""
        sharing: dict[int, list[Any]] = defaultdict(list)
        for op in (op for op in module.ops if isinstance(op, memref.GlobalOp)):
            if isinstance(op.initial_value, DenseIntOrFPElementsAttr):
                sharing[id(op.initial_value.data.data)].append(op)
            elif once and isinstance(op.type, MemRefType) and op.type.has_static_shape():
                slot = self.globals[op.sym_name.data] = self.new_slot()
                size = op.type.element_count() * dtype_of(op.type).size
                self.prepared.append(abi.Prepared(slot, size))
        for alike in sharing.values():
            names = dict.fromkeys((op.sym_name.data for op in alike), slot := self.new_slot())
            data = array_of(alike[0].initial_value).reshape(-1).view(np.uint8)
            if is_read_once := self._are_read_once(names):
                self.read_once.append(slot)
            self.constants.append(abi.Constant(slot, data if is_read_once else aligned(data)))
            self.globals |= names

    def _are_read_once(self, names: Iterable[str]) -> bool:
        return self._only_once.issuperset(names)

    def _end_function(self, function: FuncOp, name: str) -> None:
        if self.in_parts:
            runs_once = function.sym_name.data in self._only_once
            self.parts.append(Part(function, name, self.text(), runs_once))
            self.declarations, self.definitions, self.metadata = {}, [], []

    def new_slot(self, like: SSAValue | None = None) -> int:
        slot = self.words
        self.words += abi.SIZES + (
            len(sizes_of(like.type)) + free_strides(like.type) if like else 0
        )
        return slot

    def new_word(self) -> int:
        self.words += 1
        return self.words - 1

    def new_buffer(self) -> int:
        self.buffers.append(slot := self.new_slot())
        return slot

    def loop_hint(self, hint: str) -> str:
        name = f"!{len(self.metadata)}"
        self.metadata.append(f'{name} = distinct !{{{name}, !{{!"llvm.loop.unroll.{hint}"}}}}')
        return name

    def text(self) -> str:
        width = self.target.vector_bytes * 8
        tuning = f'"prefer-vector-width"="{width}" "tune-cpu"="{self.target.tuning}"'
        extensions = "".join(f' "target-features"="+{x}"' for x in self.target.features & BYTE_DOTS)
        attributes = f"attributes #0 = {{ nounwind {tuning}{extensions} }}"
        trailer = "\n".join([*self.declarations.values(), attributes, *self.metadata])
        return (
            "\n\n".join([f'target triple = "{self.target.triple}"', *self.definitions, trailer])
            + "\n"
        )

    def layout(self) -> abi.FrameLayout:
        inputs, outputs = (
            tuple(self.slots[x] for x in xs) for xs in (self.entry.args, returned(self.entry))
        )
        return abi.FrameLayout(
            self.words,
            inputs,
            outputs,
            tuple(self.buffers),
            tuple(self.constants),
            tuple(self.messages),
            tuple(self.prepared),
            tuple(self.read_once),
        )


def _symbols_used_by(entry: FuncOp, module: ModuleOp) -> set[str]:
    """The names of `entry` and of the functions and the globals that it leads to."""
    by_name = {function.sym_name.data: function for function in functions(module)}
    used, pending = {entry.sym_name.data}, [entry]
    while pending:
        for op in pending.pop().walk():
            if isinstance(op, CallOp | memref.GetGlobalOp):
                name = (op.callee if isinstance(op, CallOp) else op.name_).string_value()
                pending += [by_name[name]] if name in by_name and name not in used else []
                used.add(name)
    return used


def _symbol(name: str, number: int) -> str:
    """Its part before the first dot is never `KERNEL`, and it is no name of the C library."""
    plain = "".join(c if c.isascii() and c.isalnum() else "_" for c in name)
    return f"{plain}{'_' * (plain == KERNEL)}.{number}"
