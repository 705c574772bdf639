"""Emits a module for a CPU, where a threaded loop is a task for the thread pool."""

from collections.abc import Sequence

from xdsl.dialects import memref
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from torchloom.base.errors import CompileError
from torchloom.base.target import Target
from torchloom.dialects.dataflow import captured
from torchloom.dialects.locations import op_diagnostic
from torchloom.dialects.targets import required_target
from torchloom.lowering.llvm import dots  # noqa: F401  It adds to the instructions.
from torchloom.lowering.llvm.emitter import FRAME, FunctionEmitter, parameter_list
from torchloom.lowering.llvm.module import ModuleEmitter, Part
from torchloom.lowering.llvm.writer import I64, POINTER, VOID, Operand, Type, literal, llvm_type
from torchloom.runtime import abi

_ALIGNMENT = 64


def emit_llvm(module: ModuleOp, target: Target | None = None) -> tuple[str, abi.FrameLayout]:
    emitter = ModuleEmitter(module, target or required_target(module), _PoolEmitter)
    return emitter.text(), emitter.layout()


def emit_parts(module: ModuleOp, target: Target) -> tuple[list[Part], abi.FrameLayout]:
    emitter = ModuleEmitter(module, target, _PoolEmitter, in_parts=True)
    return emitter.parts, emitter.layout()


class _PoolEmitter(FunctionEmitter):
    def preparation(self, function: FuncOp) -> None:
        """It does without the pool, so that a process may load a program and then fork."""
        self.name, serial = f"@{abi.PREPARE}", _PoolEmitter(self.module)
        task, shared = Operand(POINTER, "%task"), Operand(POINTER, "%shared")
        count, zero = Operand(I64, "%count"), literal(I64, 0)
        serial.w.call(VOID, task.text, shared, zero, count, zero)
        serial._finish(f"internal void @serial_for({task}, {shared}, {count}, i64 %threads) #0")
        self._set_word(abi.PARALLEL_FOR, Operand(POINTER, "@serial_for"))
        self._set_word(abi.THREADS, literal(I64, 1))
        self._block(function.body.block)
        self._finish(f"void {self.name}({FRAME}) #0")

    def _launch(self, op: Operation, count: Operand) -> None:
        """Runs the loop as a task on the thread pool. Each thread gets its own scratch buffers."""
        w, allocs = self.w, [inner for inner in op.walk() if isinstance(inner, memref.AllocOp)]
        shared = captured(op)
        if any(size not in shared for alloc in allocs for size in alloc.operands):
            raise CompileError(op_diagnostic(op, "must size its buffers before it starts"))
        threads, offsets = w.intrinsic("smin", self._word(abi.THREADS), count), [literal(I64, 0)]
        for alloc in allocs:
            padded = w.intrinsic("sadd.sat", self._bytes(alloc), literal(I64, _ALIGNMENT - 1))
            offsets.append(
                w.intrinsic("sadd.sat", offsets[-1], w.binary("and", padded, -_ALIGNMENT))
            )
        total = w.intrinsic("smul.fix.sat", offsets[-1], threads, literal(Type("i32"), 0))
        scratch = self._reserve(self.module.scratch, total) if allocs else Operand(POINTER, "null")
        passed = [x for x in shared if self.values[x].text.startswith("%")]
        fields = [FRAME, scratch, *offsets, *(self.values[x] for x in passed)]
        record = Type(f"{{{', '.join(str(x.type) for x in fields)}}}")
        environment = w.stack_memory(record)
        for n, x in enumerate(fields):
            w.do(f"store {x}, {w.field(record, environment, n)}")
        name = f'@"{self.name.strip(chr(34) + "@")}.{w.fresh("task")}'
        body = _PoolEmitter(self.module)
        body.values = {x: self.values[x] for x in shared if x not in passed}
        body._task_body(f'{name}.body"', op, [*(alloc.memref for alloc in allocs), *passed])
        _PoolEmitter(self.module)._task(f'{name}"', f'{name}.body"', record, fields, len(allocs))
        pool = self._word(abi.PARALLEL_FOR, POINTER).text
        w.call(VOID, pool, Operand(POINTER, f'{name}"'), environment, count, threads)

    def _task_body(self, name: str, op: Operation, parameters: Sequence[SSAValue]) -> None:
        self.name, limits = name, [Operand(I64, "%begin"), Operand(I64, "%end")]
        self.values |= {x: Operand(llvm_type(x.type), f"%a{n}") for n, x in enumerate(parameters)}
        header = parameter_list([*limits, *(self.values[x] for x in parameters)])
        self._scf_for(op, limits[0], limits[1], literal(I64, 1))
        self._finish(f"internal void {name}({FRAME}, {header}) noinline #0")

    def _task(
        self, name: str, body: str, record: Type, fields: Sequence[Operand], buffers: int
    ) -> None:
        """Unpacks the environment into arguments, where LLVM can be told that they do not alias."""
        w, environment = self.w, Operand(POINTER, "%shared")
        frame, scratch, *rest = (
            w.let(
                x.type,
                f"load {x.type}, {w.field(record, environment, n)}",
            )
            for n, x in enumerate(fields)
        )
        own = w.offset(scratch, "i8", w.binary("mul", rest[buffers], Operand(I64, "%thread")))
        arguments = [
            *(w.offset(own, "i8", offset) for offset in rest[:buffers]),
            *rest[buffers + 1 :],
        ]
        w.call(VOID, body, frame, Operand(I64, "%begin"), Operand(I64, "%end"), *arguments)
        self._finish(f"internal void {name}(ptr %shared, i64 %begin, i64 %end, i64 %thread) #0")
