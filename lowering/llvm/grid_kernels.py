"""Emits a loop over blocks as a kernel for a GPU."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from xdsl.dialects.scf import IfOp
from xdsl.ir import Operation, SSAValue

from torchloom.base.errors import CompileError
from torchloom.base.target import CUDA
from torchloom.dialects.builtin_types import dtype_of, lanes_of
from torchloom.dialects.locations import assertion_message, op_diagnostic
from torchloom.dialects.loom import BLOCK, TEAM, THREAD, WIDE
from torchloom.dialects.loom_vectors import ExchangeOp
from torchloom.lowering.llvm.alignment import WIDEST_ACCESS, alignment_of, vector_buffers
from torchloom.lowering.llvm.emitter import FunctionEmitter
from torchloom.lowering.llvm.instructions import Writer, element_address, from_memory
from torchloom.lowering.llvm.module import ModuleEmitter
from torchloom.lowering.llvm.unrolling import constant_of
from torchloom.lowering.llvm.writer import (
    I1,
    I32,
    I64,
    LIKELY,
    POINTER,
    VOID,
    Operand,
    Type,
    bytes_constant,
    literal,
    llvm_type,
)
from torchloom.lowering.loops.grid import WARP

_ALL_LANES = literal(I32, -1)
_READS = ("memref.load", "vector.load", "vector.gather")


def mapped(op: Operation, name: str) -> int:
    size = getattr(getattr(op.attributes.get(name), "value", None), "data", None)
    if size not in (32, 64, 128, 256, 512, 1024):
        raise CompileError(op_diagnostic(op, f"needs {name} to be a power of 2 from 32 to 1024"))
    return int(size)


def _is_over_threads(op: Operation) -> bool:
    return THREAD in op.attributes or TEAM in op.attributes


class KernelEmitter(FunctionEmitter):
    def __init__(self, module: ModuleEmitter, externals: dict[str, str]) -> None:
        super().__init__(module)
        self.externals = externals
        self.w = Writer(externals, CUDA, math_prefix="__nv_")

    def define(self, name: str, op: Operation, parameters: list[Operand]) -> str:
        w, body, self.threads = self.w, op.regions[0].block, mapped(op, BLOCK)
        if any(inner.name == "func.call" for inner in op.walk()):
            raise CompileError(op_diagnostic(op, "cannot call on a GPU"))
        # With their ranges, LLVM narrows most index arithmetic to 32 bits.
        self.thread = self._register("tid.x", self.threads)
        self.values[body.args[0]] = self._register("ctaid.x", constant_of(op.operands[1]))
        self.body, self.aligned = body, set[SSAValue]()
        if buffers := [x for x in vector_buffers(op) if x in self.values]:
            self._block_if_aligned(buffers)
        self._block(body)
        w.do("ret void")
        # Without a least number of blocks, ptxas spills registers to fit more of them.
        attributes = f'nounwind convergent "nvvm.maxntid"="{self.threads}" "nvvm.minctasm"="2"'
        header = f"ptx_kernel void @{name}({self._declared(op, parameters)}) {attributes}"
        return w.definition(header)

    def _declared(self, op: Operation, parameters: list[Operand]) -> str:
        """LLVM cannot tell that a buffer is only read, once its alignment has been tested."""
        users = (inner for inner in op.walk() if inner.name not in _READS)
        written = {self.values.get(x) for inner in users for x in inner.operands}
        return ", ".join(
            f"ptr noalias {'readonly ' * (x not in written)}{x.text}"
            if x.type == POINTER
            else str(x)
            for x in parameters
        )

    def _block_if_aligned(self, buffers: Sequence[SSAValue]) -> None:
        """A copy of the code with wide loads and stores. A view of a tensor may start anywhere."""
        w, given = self.w, dict(self.values)
        addresses = (w.let(I64, f"ptrtoint {self.values[x]} to i64") for x in buffers)
        low_bits = w.binary("and", reduce(partial(w.binary, "or"), addresses), WIDEST_ACCESS - 1)
        with w.only_if(w.binary("icmp eq", low_bits, 0), f", !prof {LIKELY}"):
            # LLVM would merge the two copies where they are alike, with the lesser alignment.
            fence = 'call void asm sideeffect "", ""() memory(inaccessiblemem: readwrite)'
            self.aligned = set(buffers)
            w.do(fence)
            self._block(self.body)
            w.do(fence)
            w.do("ret void")
        self.values, self.aligned = given, set()

    def _vector_load(self, op: Operation, *place: Operand) -> list[Operand]:
        pointer, element, _ = element_address(self.w, op, 0, *place)
        type_ = llvm_type(op.results[0].type).of(element.element)
        loaded = self.w.let(type_, f"load {type_}, {pointer}, align {self._alignment(op)}")
        return [from_memory(self.w, op, loaded)]

    def _vector_store(self, op: Operation, x: Operand, *place: Operand) -> None:
        pointer = element_address(self.w, op, 1, *place)[0]
        stored = self.w.cast("zext", x, "i8") if x.type.element == "i1" else x
        self.w.do(f"store {stored}, {pointer}, align {self._alignment(op)}")

    def _alignment(self, op: Operation) -> int:
        buffer = op.operands[-2] if op.name == "vector.store" else op.operands[0]
        return alignment_of(op) if buffer in self.aligned else dtype_of(buffer.type).size

    def _scf_if(self, op: IfOp, condition: Operand) -> list[Operand]:
        """Wide loads that go byte by byte would take the registers of the aligned copy too."""
        is_useless = WIDE in op.attributes and not self.aligned
        return super()._scf_if(op, literal(I1, 0) if is_useless else condition)

    def _memref_alloc(self, op: Operation, *sizes: Operand) -> list[Operand]:
        if sizes or op.parent is not self.body:
            raise CompileError(
                op_diagnostic(op, "needs constant sizes, and a whole block, on a GPU")
            )
        type_: Any = op.results[0].type
        size = type_.element_count() * dtype_of(type_).size
        return [self._shared_memory(f"tile_{self.body.get_operation_index(op)}", size)]

    def _shared_memory(self, name: str, size: int) -> Operand:
        """Kernels may have the same variable. Each block has its own copy."""
        name = f"@{name}_{size}"
        self.externals[name] = (
            f"{name} = internal addrspace(3) global [{size} x i8] poison, align 16"
        )
        return self.w.let(POINTER, f"addrspacecast ptr addrspace(3) {name} to ptr")

    def _llvm_unrolls(self, loop: Operation) -> bool:
        """Not a loop with several sums: it has enough loads in flight, and few spare registers."""
        return len(loop.results) < 3 or constant_of(loop.operands[1]) is not None

    def _register(self, name: str, limit: int | None) -> Operand:
        value = self.w.external(I32, f"llvm.nvvm.read.ptx.sreg.{name}")
        if limit is not None and limit < 2**31:
            self.w.external(VOID, "llvm.assume", self.w.binary("icmp ult", value, limit))
        return self.w.cast("zext", value, "i64")

    def _scf_parallel(self, op: Operation, *bounds: Operand) -> None:
        if not _is_over_threads(op):
            self._scf_for(op, *bounds)
            return
        if op.parent is not self.body:
            raise CompileError(op_diagnostic(op, "must be right within a loop over blocks"))
        w, body = self.w, op.regions[0].block
        if op is not next(filter(_is_over_threads, self.body.ops)):
            self._wait_for_block()
        self.values[body.args[0]] = self.thread
        with w.only_if(w.binary("icmp slt", self.thread, bounds[1])):
            self._block(body)

    def _loom_exchange(self, op: ExchangeOp, x: Operand) -> list[Operand]:
        w, dtype, distance = self.w, dtype_of(op.result.type), op.distance.value.data
        if distance < WARP:
            lanes = (w.extract(x, lane) for lane in range(x.type.lanes))
            return [w.assemble([self._from_lane(own, dtype.bits, distance) for own in lanes])]
        # One variable for all of a kernel's exchanges, as only one is under way at a time.
        types = (inner.result.type for inner in self.body.walk() if isinstance(inner, ExchangeOp))
        size = max(lanes_of(type_) * dtype_of(type_).size for type_ in types)
        memory = self._shared_memory("exchanged", self.threads * size)
        own, other = (
            w.offset(memory, f"[{size} x i8]", thread)
            for thread in (self.thread, w.binary("xor", self.thread, distance))
        )
        alignment = min(size & -size, WIDEST_ACCESS)
        stored = w.cast("zext", x, "i8") if x.type.element == "i1" else x
        w.do(f"store {stored}, {own}, align {alignment}")
        self._wait_for_block()
        loaded = w.let(stored.type, f"load {stored.type}, {other}, align {alignment}")
        self._wait_for_block()
        return [from_memory(w, op, loaded)]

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
