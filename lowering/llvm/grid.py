"""Emits a module for a GPU as two: host code that sizes and launches, and the kernels.

The host code is called as any other (`runtime/abi.py`). Each loop over blocks becomes a kernel.
"""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from torchloom.base.errors import CompileError
from torchloom.base.target import CUDA, host
from torchloom.dialects.dataflow import captured, producer
from torchloom.dialects.functions import result_attributes, returned
from torchloom.dialects.locations import op_diagnostic
from torchloom.dialects.loom import BLOCK, SCALAR
from torchloom.lowering.llvm.emitter import (
    FunctionEmitter,
)
from torchloom.lowering.llvm.grid_kernels import KernelEmitter, mapped
from torchloom.lowering.llvm.instructions import element_address, emits, from_memory
from torchloom.lowering.llvm.module import ModuleEmitter
from torchloom.lowering.llvm.writer import (
    I1,
    I64,
    Operand,
    Type,
    literal,
    llvm_type,
)
from torchloom.runtime import abi


def emit_grid(module: ModuleOp) -> tuple[str, abi.FrameLayout, str]:
    """The LLVM IR of the host code, its frame, and the LLVM IR of the kernels."""
    emitter = _GridEmitter(module)
    device = [f'target triple = "{CUDA.triple}"', *emitter.kernels, *emitter.externals.values()]
    return emitter.text(), emitter.layout(), "\n\n".join([*device, *emitter.metadata]) + "\n"


class _GridEmitter(ModuleEmitter):
    def __init__(self, module: ModuleOp) -> None:
        self.kernels: list[str] = []
        self.externals: dict[str, str] = {}
        super().__init__(module, host(), _HostEmitter)


class _HostEmitter(FunctionEmitter):
    module: _GridEmitter

    def _launch(self, op: Operation, count: Operand) -> None:
        w, shared, number = self.w, captured(op), len(self.module.kernels)
        passed = [x for x in shared if self.values[x].text.startswith("%")]
        kernel = KernelEmitter(self.module, self.module.externals)
        kernel.values = {x: self.values[x] for x in shared}
        kernel.values |= {x: Operand(llvm_type(x.type), f"%a{n}") for n, x in enumerate(passed)}
        parameters = [kernel.values[x] for x in passed]
        self.module.kernels.append(kernel.define(abi.kernel_name(number), op, parameters))
        # The driver takes an array of pointers to the arguments.
        table, arguments = (w.stack_memory(Type(f"[{len(passed)} x i64]")) for _ in range(2))
        for n, x in enumerate(passed):
            value, place = self.values[x], w.offset(arguments, "i64", n)
            w.do(f"store {w.cast('zext', value, 'i8') if value.type == I1 else value}, {place}")
            w.do(f"store {place}, {w.offset(table, 'i64', n)}")
        shape = [literal(I64, number), count, literal(I64, mapped(op, BLOCK))]
        self._request(abi.LAUNCH, *shape, table)

    def _memref_load(self, op: Operation, *place: Operand) -> list[Operand]:
        """Loads a size that depends on data, for which the host must wait for the device."""
        w, (address, element, size) = self.w, element_address(self.w, op, 0, *place)
        self._request(abi.READ, copy := w.stack_memory(I64), address, literal(I64, size))
        return [from_memory(w, op, w.let(element, f"load {element}, {copy}"))]

    def _memref_store(self, op: Operation, *operands: Operand) -> None:
        """Only a result that is a Python number is in the host's memory."""
        entry, cast = self.module.entry, producer(op.operands[1])
        numbers = (
            x for x, marks in zip(returned(entry), result_attributes(entry)) if SCALAR in marks
        )
        if cast is None or not set(cast.operands).intersection(numbers):
            self._vector_store(op)
        emits[op.name](self.w, op, *operands)

    def _vector_store(self, op: Operation, *operands: Operand) -> None:
        raise CompileError(op_diagnostic(op, "must be within a loop over blocks"))

    _vector_load = _vector_gather = _loom_atomic = _vector_store
