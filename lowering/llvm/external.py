"""Emits `loom.external_call`, as a request that `runtime/external.py` serves."""

import json

from xdsl.ir import Operation, SSAValue

from torchloom.dialects.loom_external import ExternalCallOp
from torchloom.lowering.llvm.emitter import FunctionEmitter
from torchloom.lowering.llvm.module import ModuleEmitter
from torchloom.lowering.llvm.writer import I64, POINTER, Operand, Type, bytes_constant, literal
from torchloom.runtime import abi


class CallingEmitter(FunctionEmitter):
    """Each result's address goes to a word of the frame. It lives until that word is used again."""

    def __init__(self, module: ModuleEmitter) -> None:
        super().__init__(module)
        self._holders: dict[SSAValue, int] = {}
        self._free_holders: list[int] = []

    def _loom_external_call(self, op: ExternalCallOp, *operands: Operand) -> list[Operand]:
        w, declarations = self.w, self.module.declarations
        name = f"description_{len(declarations)}"
        declarations[name] = bytes_constant(name, f"{json.dumps(op.description)}\0".encode())
        words = Operand(POINTER, f"@{name}"), *operands
        table = w.stack_memory(Type(f"[{len(words)} x i64]"))
        for n, word in enumerate(words):
            w.do(f"store {word}, {w.offset(table, 'i64', n)}")
        holder = self._free_holders.pop() if self._free_holders else self.module.new_word()
        self._holders[op.result] = holder
        self._request(abi.CALL, literal(I64, holder), table, literal(I64, 8 * len(words)))
        return [self._word(holder, POINTER)]

    def _memref_dealloc(self, op: Operation, buffer: Operand) -> None:
        if (holder := self._holders.get(op.operands[0])) is None:
            return super()._memref_dealloc(op, buffer)
        self._free_holders.append(holder)
