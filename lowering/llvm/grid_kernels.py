"""Emits a loop over blocks as a kernel for a GPU."""

from typing import Any

from xdsl.dialects import memref
from xdsl.ir import Operation

from torchloom.base.errors import CompileError
from torchloom.base.target import CUDA
from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.locations import assertion_message, op_diagnostic
from torchloom.dialects.loom import BLOCK, TEAM
from torchloom.lowering.llvm.emitter import (
    FunctionEmitter,
    parameter_list,
)
from torchloom.lowering.llvm.instructions import Writer, emits
from torchloom.lowering.llvm.module import ModuleEmitter
from torchloom.lowering.llvm.unrolling import constant_of
from torchloom.lowering.llvm.writer import (
    I32,
    I64,
    POINTER,
    VOID,
    Operand,
    Type,
    bytes_constant,
    literal,
)
from torchloom.lowering.loops.grid import WARP

_ALL_LANES = literal(I32, -1)


def mapped(op: Operation, name: str) -> int:
    size = getattr(getattr(op.attributes.get(name), "value", None), "data", None)
    if size not in (1, 32, 64, 128, 256, 512, 1024):
        raise CompileError(op_diagnostic(op, f"needs {name} of 1, or a power of 2 from 32 to 1024"))
    return int(size)


class KernelEmitter(FunctionEmitter):
    def __init__(self, module: ModuleEmitter, externals: dict[str, str]) -> None:
        super().__init__(module)
        self.externals = externals
        self.w = Writer(externals, CUDA, math_prefix="__nv_")

    def define(self, name: str, op: Operation, parameters: list[Operand]) -> str:
        w, body, self.threads = self.w, op.regions[0].block, mapped(op, BLOCK)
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
        return w.definition(header)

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
        self.values[body.args[0]] = member = w.binary("udiv", self.thread, mapped(op, TEAM))
        with w.only_if(w.binary("icmp slt", member, bounds[1])):
            self._block(body)

    def _scf_for(
        self, op: Operation, low: Operand, high: Operand, step: Operand, *initial: Operand
    ) -> list[Operand]:
        if TEAM not in op.attributes:
            return super()._scf_for(op, low, high, step, *initial)
        team, terminator = mapped(op, TEAM), op.regions[0].block.last_op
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
        self.externals["shared"] = f"@warps = internal addrspace(3) global [{WARP} x i64] poison"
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
        w, externals = self.w, self.externals
        name = f"message_{len(externals)}"
        externals[name] = bytes_constant(name, f"{assertion_message(op)}\0".encode())
        externals["origin"] = bytes_constant("origin", b"torchloom\0")
        message, origin = Operand(POINTER, f"@{name}"), Operand(POINTER, "@origin")
        with w.rarely(w.binary("xor", holds, 1)):
            line, character_size = literal(I32, 0), literal(I64, 1)
            w.external(VOID, "__assertfail", message, origin, line, origin, character_size)
            w.do("ret void")
