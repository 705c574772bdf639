"""Emits a module for a GPU as two: host code that sizes and launches, and the kernels.

Each loop over blocks becomes a kernel. The host code calls the driver through its frame
(`runtime/abi.py`).
"""

from collections.abc import Iterable, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from torchloom.base.errors import CompileError
from torchloom.base.target import CUDA, host
from torchloom.dialects.dataflow import captured, producer
from torchloom.dialects.functions import argument_attributes, result_attributes, returned
from torchloom.dialects.locations import op_diagnostic
from torchloom.dialects.loom import BLOCK, SCALAR
from torchloom.lowering.llvm.emitter import FRAME
from torchloom.lowering.llvm.external import CallingEmitter
from torchloom.lowering.llvm.grid_kernels import KernelEmitter, mapped
from torchloom.lowering.llvm.instructions import element_address, emits, from_memory
from torchloom.lowering.llvm.module import ModuleEmitter
from torchloom.lowering.llvm.writer import (
    I1,
    I32,
    I64,
    POINTER,
    VOID,
    Operand,
    Type,
    literal,
    llvm_type,
)
from torchloom.runtime import abi

_MOST_BLOCKS = 2**31 - 1
_UNNAMED = "unnamed_kernel"
_NULL = Operand(POINTER, "null")


def emit_grid(module: ModuleOp) -> tuple[str, abi.FrameLayout, str]:
    """The LLVM IR of the host code, its frame, and the LLVM IR of the kernels."""
    emitter = _GridEmitter(module)
    device = [f'target triple = "{CUDA.triple}"', *emitter.kernels, *emitter.externals.values()]
    return emitter.text(), emitter.layout(), "\n\n".join([*device, *emitter.metadata]) + "\n"


class _GridEmitter(ModuleEmitter):
    header_words = abi.DEVICE_HEADER_WORDS

    def __init__(self, module: ModuleOp) -> None:
        self.kernels: list[str] = []
        self.externals: dict[str, str] = {}
        self.needs: dict[int, int] = {}  # for an intermediate's slot, the word with its most bytes
        self._numbers: dict[str, int] = {}
        super().__init__(module, host(), _HostEmitter)
        _HostEmitter(self).launcher()
        _HostEmitter(self).device_entry()

    def _are_read_once(self, names: Iterable[str]) -> bool:
        return True  # as they are copied to the device

    def number_of(self, kernel: str) -> int:
        """Kernels with equal text share their code."""
        if kernel not in self._numbers:
            self._numbers[kernel] = number = len(self.kernels)
            self.kernels.append(kernel.replace(_UNNAMED, abi.kernel_name(number)))
        return self._numbers[kernel]


class _HostEmitter(CallingEmitter):
    module: _GridEmitter

    def device_entry(self) -> None:
        """`main`, with its arena and in its context. The thread may have another, or none."""
        w, top = self.w, self._word(abi.ARENA)
        for slot, need in self.module.needs.items():
            self._set_word(slot + abi.ADDRESS, top)
            self._set_word(need, literal(I64, 0))
            top = w.binary("add", top, self._word(slot + abi.CAPACITY))
        self._driver("cuCtxGetCurrent", found := w.stack_memory(POINTER))
        context = self._word(abi.CONTEXT, POINTER)
        is_foreign = w.binary("icmp ne", w.let(POINTER, f"load ptr, {found}"), context)
        with w.rarely(is_foreign):
            self._driver("cuCtxPushCurrent", context)
        w.call(VOID, f"@{abi.ENTRY}", FRAME)
        with w.rarely(is_foreign):
            self._driver("cuCtxPopCurrent", found)
        self._fit_capacities()
        self._finish(f"void @{abi.DEVICE_ENTRY}({FRAME}) #0")

    def _fit_capacities(self) -> None:
        """A capacity shrinks only if half of it was idle, since sizes from data go up and down."""
        w, total = self.w, literal(I64, 0)
        for slot, need in self.module.needs.items():
            size, needed = self._word(slot + abi.CAPACITY), self._word(need)
            size = w.select(w.binary("icmp slt", needed, w.binary("ashr", size, 1)), needed, size)
            size = w.binary("add", size, abi.DEVICE_ALIGNMENT - 1)
            size = w.binary("and", size, -abi.DEVICE_ALIGNMENT)
            self._set_word(slot + abi.CAPACITY, size)
            total = w.binary("add", total, size)
        self._set_word(abi.ARENA_BYTES, total)

    def _reserve(self, slot: int, size: Operand, sizes: Sequence[Operand] = ()) -> Operand:
        if slot in self.module.buffers:
            if slot not in (needs := self.module.needs):
                needs[slot] = self.module.new_word()
            self._set_word(needs[slot], self.w.intrinsic("smax", self._word(needs[slot]), size))
        return super()._reserve(slot, size, sizes)

    def _driver(self, name: str, *arguments: Operand) -> None:
        """Calls the driver, and returns if that fails. Only a call's first failure is reported."""
        w, index = self.w, abi.DRIVER_FUNCTIONS.index(name)
        result = w.call(I32, self._word(abi.DRIVER + index, POINTER).text, *arguments)
        with w.rarely(w.binary("icmp ne", result, 0)):
            self._return_if_failed()
            self._request(abi.FAIL, literal(I64, index), w.cast("zext", result, "i64"))

    def _return_if_failed(self) -> None:
        self._fail_if(self.w.binary("icmp ne", self._word(abi.STATUS), 0), None)

    def launcher(self) -> None:
        w, one = self.w, literal(I32, 1)
        number, blocks = Operand(I64, "%number"), Operand(I64, "%blocks")
        threads, table = Operand(I32, "%threads"), Operand(POINTER, "%table")
        self._fail_if(w.binary("icmp sle", blocks, 0), None)
        self.module.messages.append("the call needs more blocks of threads than CUDA allows")
        self._fail_if(w.binary("icmp sgt", blocks, _MOST_BLOCKS), len(self.module.messages))
        place = w.offset(self._word(abi.KERNELS, POINTER), "ptr", number)
        kernel, stream = w.let(POINTER, f"load ptr, {place}"), self._word(abi.STREAM, POINTER)
        shape = w.cast("trunc", blocks, "i32"), one, one, threads, one, one
        self._driver("cuLaunchKernel", kernel, *shape, literal(I32, 0), stream, table, _NULL)
        self._finish(f"void @launch({FRAME}, {number}, {blocks}, {threads}, {table}) noinline #0")

    def _launch(self, op: Operation, count: Operand) -> None:
        w, shared = self.w, captured(op)
        passed = [x for x in shared if self.values[x].text.startswith("%")]
        kernel = KernelEmitter(self.module, self.module.externals)
        kernel.values = {x: self.values[x] for x in shared}
        kernel.values |= {x: Operand(llvm_type(x.type), f"%a{n}") for n, x in enumerate(passed)}
        parameters = [kernel.values[x] for x in passed]
        number = self.module.number_of(kernel.define(_UNNAMED, op, parameters))
        # The driver takes an array of pointers to the arguments.
        table, arguments = (w.stack_memory(Type(f"[{len(passed)} x i64]")) for _ in range(2))
        for n, x in enumerate(passed):
            value, place = self.values[x], w.offset(arguments, "i64", n)
            w.do(f"store {w.cast('zext', value, 'i8') if value.type == I1 else value}, {place}")
            w.do(f"store {place}, {w.offset(table, 'i64', n)}")
        threads = literal(I32, mapped(op, BLOCK))
        w.call(VOID, "@launch", FRAME, literal(I64, number), count, threads, table)
        self._return_if_failed()

    def _memref_load(self, op: Operation, *place: Operand) -> list[Operand]:
        """Loads a size that depends on data, for which the host must wait for the device.

        Only an argument that is a Python number is in the host's memory.
        """
        w, (address, element, size) = self.w, element_address(self.w, op, 0, *place)
        entry, is_number = self.module.entry, literal(I1, 0)
        for x, marks in zip(entry.args, argument_attributes(entry)):
            if SCALAR in marks:
                number = self._word(self.module.slots[x], POINTER)
                is_number = w.binary("or", is_number, w.binary("icmp eq", address, number))

        def copied() -> list[Operand]:
            copy, stream = w.stack_memory(I64), self._word(abi.STREAM, POINTER)
            self._driver("cuMemcpyDtoHAsync", copy, address, literal(I64, size), stream)
            self._driver("cuStreamSynchronize", stream)
            return [copy]

        [copy] = self._either(is_number, lambda: [address], copied)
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
