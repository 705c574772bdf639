"""Emits a module for a GPU as two: host code that sizes and launches, and the kernels.

The host code is called as any other (`runtime/abi.py`). Each loop over blocks becomes a kernel.
"""

from typing import Any

from xdsl.dialects import memref
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from torchloom.base.errors import CompileError
from torchloom.base.target import CUDA, host
from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.dataflow import captured, producer
from torchloom.dialects.functions import result_attributes, returned
from torchloom.dialects.locations import assertion_message, op_diagnostic
from torchloom.dialects.loom import BLOCK, SCALAR, TEAM
from torchloom.lowering.llvm.emitter import (
    FunctionEmitter,
    parameter_list,
)
from torchloom.lowering.llvm.instructions import Writer, element_address, emits, from_memory
from torchloom.lowering.llvm.module import ModuleEmitter
from torchloom.lowering.llvm.unrolling import constant_of
from torchloom.lowering.llvm.writer import (
    I1,
    I32,
    I64,
    POINTER,
    VOID,
    Operand,
    Type,
    bytes_constant,
    literal,
    llvm_type,
)
from torchloom.lowering.loops.grid import WARP
from torchloom.runtime import abi

_ALL_LANES = literal(I32, -1)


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


def _mapped(op: Operation, name: str) -> int:
    size = getattr(getattr(op.attributes.get(name), "value", None), "data", None)
    if size not in (1, 32, 64, 128, 256, 512, 1024):
        raise CompileError(op_diagnostic(op, f"needs {name} of 1, or a power of 2 from 32 to 1024"))
    return int(size)


class _HostEmitter(FunctionEmitter):
    module: _GridEmitter

    def _launch(self, op: Operation, count: Operand) -> None:
        w, shared, number = self.w, captured(op), len(self.module.kernels)
        passed = [x for x in shared if self.values[x].text.startswith("%")]
        kernel = _KernelEmitter(self.module)
        kernel.values = {x: self.values[x] for x in shared}
        kernel.values |= {x: Operand(llvm_type(x.type), f"%a{n}") for n, x in enumerate(passed)}
        kernel.define(abi.kernel_name(number), op, [kernel.values[x] for x in passed])
        # The driver takes an array of pointers to the arguments.
        table, arguments = (w.stack_memory(Type(f"[{len(passed)} x i64]")) for _ in range(2))
        for n, x in enumerate(passed):
            value, place = self.values[x], w.offset(arguments, "i64", n)
            w.do(f"store {w.cast('zext', value, 'i8') if value.type == I1 else value}, {place}")
            w.do(f"store {place}, {w.offset(table, 'i64', n)}")
        shape = [literal(I64, number), count, literal(I64, _mapped(op, BLOCK))]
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


class _KernelEmitter(FunctionEmitter):
    module: _GridEmitter

    def __init__(self, module: _GridEmitter) -> None:
        super().__init__(module)
        self.w = Writer(module.externals, CUDA, math_prefix="__nv_")

    def define(self, name: str, op: Operation, parameters: list[Operand]) -> None:
        w, body, self.threads = self.w, op.regions[0].block, _mapped(op, BLOCK)
        if any(
            isinstance(inner, memref.AllocOp) or inner.name == "func.call" for inner in op.walk()
        ):
            raise CompileError(op_diagnostic(op, "can neither allocate nor call on a GPU"))
        # With their ranges, LLVM narrows most index arithmetic to 32 bits.
        self.thread = self._register("tid.x", self.threads)
        self.values[body.args[0]] = self._register("ctaid.x", constant_of(op.operands[1]))
        self._block(body)
        w.do("ret void")
        # Without a least number of blocks, ptxas spills registers to fit more of them.
        attributes = f'nounwind convergent "nvvm.maxntid"="{self.threads}" "nvvm.minctasm"="2"'
        header = f"ptx_kernel void @{name}({parameter_list(parameters)}) {attributes}"
        self.module.kernels.append(w.definition(header))

    def _llvm_unrolls(self, loop: Operation) -> bool:
        """Not a loop with several sums: it has enough loads in flight, and few spare registers."""
        return len(loop.results) < 3 or constant_of(loop.operands[1]) is not None

    def _register(self, name: str, limit: int | None) -> Operand:
        value = self.w.external(I32, f"llvm.nvvm.read.ptx.sreg.{name}")
        if limit is not None and limit < 2**31:
            self.w.external(VOID, "llvm.assume", self.w.binary("icmp ult", value, limit))
        return self.w.cast("zext", value, "i64")

    def _scf_parallel(self, op: Operation, *bounds: Operand) -> None:
        if TEAM not in op.attributes:
            self._scf_for(op, *bounds)
            return
        w, body = self.w, op.regions[0].block
        self.values[body.args[0]] = member = w.binary("udiv", self.thread, _mapped(op, TEAM))
        with w.only_if(w.binary("icmp slt", member, bounds[1])):
            self._block(body)

    def _scf_for(
        self, op: Operation, low: Operand, high: Operand, step: Operand, *initial: Operand
    ) -> list[Operand]:
        if TEAM not in op.attributes:
            return super()._scf_for(op, low, high, step, *initial)
        team, terminator = _mapped(op, TEAM), op.regions[0].block.last_op
        assert terminator is not None
        first = self.w.binary("urem", self.thread, team)
        parts = super()._scf_for(op, first, high, literal(I64, team), *initial)
        return [self._across(team, x.owner, part) for x, part in zip(terminator.operands, parts)]

    def _across(self, team: int, combiner: Any, x: Operand) -> Operand:
        """Combines the values of a team, in the same order for every member."""
        w, combine = self.w, emits[combiner.name]
        for distance in (16, 8, 4, 2, 1):
            x = combine(
                w, combiner, x, self._from_lane(x, dtype_of(combiner.result.type).bits, distance)
            )
        if team == WARP:
            return x
        # Such a team is a whole block. Each warp leaves its value in shared memory.
        self.module.externals["shared"] = (
            f"@warps = internal addrspace(3) global [{WARP} x i64] poison"
        )
        warps = w.let(POINTER, "addrspacecast ptr addrspace(3) @warps to ptr")
        w.do(f"store {x}, {w.offset(warps, 'i64', w.binary('udiv', self.thread, WARP))}")
        self._wait_for_block()
        x, *others = [
            w.let(x.type, f"load {x.type}, {w.offset(warps, 'i64', n)}")
            for n in range(team // WARP)
        ]
        self._wait_for_block()
        for other in others:
            x = combine(w, combiner, x, other)
        return x

    def _wait_for_block(self) -> None:
        self.w.external(VOID, "llvm.nvvm.barrier.cta.sync.aligned.all", literal(I32, 0))

    def _from_lane(self, x: Operand, bits: int, distance: int) -> Operand:
        """`x` of the lane whose number differs from this one's in the bit `distance`."""
        w, words = self.w, Type("i32", -(-bits // 32))
        raw = w.cast("zext", x, "i32") if bits < 32 else w.let(words, f"bitcast {x} to {words}")
        rest = literal(I32, distance), literal(I32, WARP - 1)
        moved = w.assemble(
            [
                w.external(
                    I32, "llvm.nvvm.shfl.sync.bfly.i32", _ALL_LANES, w.extract(raw, n), *rest
                )
                for n in range(words.lanes)
            ]
        )
        return w.let(x.type, f"{'trunc' if bits < 32 else 'bitcast'} {moved} to {x.type}")

    def _cf_assert(self, op: Any, holds: Operand) -> None:
        """Fails on the device, as PyTorch does. To raise an error, the host would have to wait."""
        w, externals = self.w, self.module.externals
        name = f"message_{len(externals)}"
        externals[name] = bytes_constant(name, f"{assertion_message(op)}\0".encode())
        externals["origin"] = bytes_constant("origin", b"torchloom\0")
        message, origin = Operand(POINTER, f"@{name}"), Operand(POINTER, "@origin")
        with w.rarely(w.binary("xor", holds, 1)):
            line, character_size = literal(I32, 0), literal(I64, 1)
            w.external(VOID, "__assertfail", message, origin, line, origin, character_size)
            w.do("ret void")
