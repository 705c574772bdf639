"""What the functions of a module share: the frame's slots, the messages and the declarations."""

from collections.abc import Callable
from typing import Any, NamedTuple

from xdsl.dialects import memref
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from torchloom.base.errors import CompileError
from torchloom.base.target import Target
from torchloom.dialects.builtin_types import array_of, free_strides, sizes_of
from torchloom.dialects.functions import entry_function, functions, returned
from torchloom.dialects.locations import op_diagnostic
from torchloom.runtime import abi
from torchloom.runtime.memory import aligned

KERNEL = "kernel"


class Part(NamedTuple):
    """An LLVM module for one function. A callee is `KERNEL` there, so equal code is equal text."""

    function: FuncOp
    name: str
    text: str


class ModuleEmitter:
    """Emits all functions into one `text`, or else each into one of `parts`."""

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
        self.words = abi.HEADER_WORDS
        self.slots: dict[SSAValue, int] = {x: self.new_slot(x) for x in self.entry.args}
        self.buffers: list[int] = []
        self.scratch = self.new_buffer()
        self.watched = self.new_word()  # counts the calls that `abi.WATCH` is told of
        self.constants = {
            op.sym_name.data: abi.Constant(self.new_slot(), aligned(array_of(op.initial_value)))
            for op in module.ops
            if isinstance(op, memref.GlobalOp)
            and isinstance(op.initial_value, DenseIntOrFPElementsAttr)
        }
        outputs = returned(self.entry)
        if len(set(outputs)) < len(outputs) or not all(
            isinstance(x.owner, memref.AllocOp) for x in outputs
        ):
            raise CompileError(op_diagnostic(self.entry, "must return buffers that it allocates"))
        self.slots |= {x: self.new_slot(x) for x in outputs}
        callees = [
            f for f in functions(module) if f is not self.entry and not f.function_type.outputs
        ]
        self.names = {f.sym_name.data: _symbol(f.sym_name.data, n) for n, f in enumerate(callees)}
        emitter(self).entry(self.entry)
        self._end_function(self.entry, abi.ENTRY)
        for function in callees:
            name = self.names[function.sym_name.data]
            emitter(self).callee(KERNEL if in_parts else name, function.body.block)
            self._end_function(function, name)

    def _end_function(self, function: FuncOp, name: str) -> None:
        if self.in_parts:
            self.parts.append(Part(function, name, self.text()))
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
        attributes = f"attributes #0 = {{ nounwind {tuning} }}"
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
            tuple(self.constants.values()),
            tuple(self.messages),
        )


def _symbol(name: str, number: int) -> str:
    """Its part before the first dot is never `KERNEL`, and it is no name of the C library."""
    plain = "".join(c if c.isascii() and c.isalnum() else "_" for c in name)
    return f"{plain}{'_' * (plain == KERNEL)}.{number}"
