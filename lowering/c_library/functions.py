"""The functions that the header declares, as LLVM IR that any processor can run.

A session is a frame (`runtime/abi.py`), followed by a word that says whether the processor has the
target's features.
"""

from torchloom.base.target import Target
from torchloom.lowering.c_library import interface as codes
from torchloom.lowering.c_library.interface import Interface
from torchloom.lowering.c_library.processor import CHECK, baseline_attributes, emit_check
from torchloom.lowering.llvm.writer import (
    I1,
    I32,
    I64,
    POINTER,
    VOID,
    FunctionWriter,
    Operand,
    Type,
    bytes_constant,
    literal,
)
from torchloom.runtime import abi
from torchloom.runtime.threads import PARALLEL_FOR

_FRAME, _NULL = Operand(POINTER, "%frame"), Operand(POINTER, "null")
_ALIGNMENT = 64
_MUTEX_BYTES = 64  # fits any pthread_mutex_t, which on Linux starts as zeros
_CORE_MASK = Type("i1024")  # Linux's cpu_set_t


def emit_functions(interface: Interface) -> str:
    declarations = {PARALLEL_FOR: f"declare void @{PARALLEL_FOR}(ptr, ptr, i64, i64)"}
    definitions = [
        function(_Writer(declarations, interface.target), interface)
        for function in (
            _grow,
            _create,
            _run,
            _message,
            _destroy,
            *[_prepare] * bool(interface.layout.prepared),
        )
    ]
    definitions.append(emit_check(FunctionWriter(declarations), interface.target))
    constants = [
        bytes_constant(f"constant.{slot}", data, _ALIGNMENT)
        for slot, data in interface.layout.constants
    ]
    zeroed = {f"prepared.{slot}": size for slot, size in interface.layout.prepared}
    constants += [
        f"@{name} = internal global [{size} x i8] zeroinitializer, align {_ALIGNMENT}"
        for name, size in (zeroed | {"lock": _MUTEX_BYTES, "is_prepared": 8}).items()
    ]
    known = interface.messages
    texts = [
        known.get(code, "not a return code of this library") for code in _table_codes(interface)
    ]
    messages = [
        bytes_constant(f"message.{n}", f"{text}\0".encode()) for n, text in enumerate(texts)
    ]
    table = ", ".join(f"ptr @message.{n}" for n in range(len(texts)))
    messages.append(f"@messages = private constant [{len(texts)} x ptr] [{table}]")
    return "\n".join([*definitions, *declarations.values(), *messages, *constants])


def _table_codes(interface: Interface) -> range:
    """The return codes that `@messages` has a text for. The last stands for any unknown code."""
    return range(min(interface.messages), max(interface.messages) + 2)


class _Writer(FunctionWriter):
    def __init__(self, declarations: dict[str, str], target: Target) -> None:
        super().__init__(declarations)
        self._attributes = baseline_attributes(target)

    def definition(self, header: str) -> str:
        return super().definition(f"{header} {self._attributes}")

    def get(self, words: Operand, index: Operand | int, type_: Type = I64) -> Operand:
        return self.let(type_, f"load {type_}, {self.offset(words, 'i64', index)}")

    def set(self, words: Operand, index: Operand | int, value: Operand | int) -> None:
        value = value if isinstance(value, Operand) else literal(I64, value)
        self.do(f"store {value}, {self.offset(words, 'i64', index)}")

    def return_if(self, condition: Operand, result: Operand | int) -> None:
        with self.rarely(condition):
            self.do(f"ret {result if isinstance(result, Operand) else literal(I32, result)}")

    def is_null(self, pointer: Operand) -> Operand:
        return self.binary("icmp eq", pointer, _NULL)


def _grow(w: _Writer, interface: Interface) -> str:
    """The callback that grows a buffer, and lets a loop go on. Code for a CPU needs no more."""
    w.return_if(w.binary("icmp eq", w.get(_FRAME, abi.REQUEST), abi.POLL), literal(I1, 1))
    slot, size = (
        w.offset(_FRAME, "i64", w.get(_FRAME, abi.REQUEST + 1)),
        w.get(_FRAME, abi.REQUEST + 2),
    )
    w.return_if(w.binary("icmp sle", size, w.get(slot, abi.CAPACITY)), literal(I1, 1))
    w.external(VOID, "free", w.get(slot, abi.ADDRESS, POINTER))
    w.set(slot, abi.ADDRESS, _NULL)
    w.set(slot, abi.CAPACITY, -1)
    address, least = w.offset(slot, "i64", abi.ADDRESS), w.intrinsic("smax", size, literal(I64, 1))
    error = w.external(I32, "posix_memalign", address, literal(I64, _ALIGNMENT), least)
    w.return_if(w.binary("icmp ne", error, 0), literal(I1, 0))
    w.set(slot, abi.CAPACITY, size)
    w.do("ret i1 true")
    return w.definition(f"internal i1 @grow({_FRAME})")


def _prepare(w: _Writer, interface: Interface) -> str:
    """Prepares the weights, unless another session has. Gives false if memory is short."""
    lock, is_prepared = Operand(POINTER, "@lock"), Operand(POINTER, "@is_prepared")
    w.external(I32, "pthread_mutex_lock", lock)
    with w.only_if(w.binary("icmp eq", w.get(is_prepared, 0), 0)):
        w.external(VOID, abi.PREPARE, _FRAME)
        has_succeeded = w.binary("icmp eq", w.get(_FRAME, abi.STATUS), 0)
        w.set(is_prepared, 0, w.cast("zext", has_succeeded, "i64"))
        for slot in interface.layout.buffers:
            w.external(VOID, "free", w.get(_FRAME, slot + abi.ADDRESS, POINTER))
            w.set(_FRAME, slot + abi.ADDRESS, _NULL)
            w.set(_FRAME, slot + abi.CAPACITY, 0)
    w.external(I32, "pthread_mutex_unlock", lock)
    w.do(f"ret {w.binary('icmp eq', w.get(_FRAME, abi.STATUS), 0)}")
    return w.definition(f"internal i1 @prepare_once({_FRAME})")


def _create(w: _Writer, interface: Interface) -> str:
    mask = w.let(POINTER, f"alloca {_CORE_MASK}")
    w.do(f"store {_CORE_MASK} 1, {mask}")  # One core, if the call below fails.
    w.external(I32, "sched_getaffinity", literal(I32, 0), literal(I64, 128), mask)
    cores = w.cast(
        "trunc", w.intrinsic("ctpop", w.let(_CORE_MASK, f"load {_CORE_MASK}, {mask}")), "i64"
    )
    threads = w.cast("sext", Operand(I32, "%threads"), "i64")
    words = interface.layout.words
    frame = w.external(POINTER, "calloc", literal(I64, words + 1), literal(I64, 8))
    w.return_if(w.is_null(frame), _NULL)
    # Checked once per session, because `cpuid` takes microseconds in a virtual machine.
    w.set(frame, words, w.cast("zext", can_run := w.call(I1, CHECK), "i64"))
    w.set(frame, abi.CALL_BACK, Operand(POINTER, "@grow"))
    for slot, _ in interface.layout.constants:
        w.set(frame, slot + abi.ADDRESS, Operand(POINTER, f"@constant.{slot}"))
    for slot, _ in interface.layout.prepared:
        w.set(frame, slot + abi.ADDRESS, Operand(POINTER, f"@prepared.{slot}"))
    for slot in interface.layout.outputs:
        w.set(frame, slot + abi.CAPACITY, -1)
    if interface.layout.prepared:
        with w.only_if(can_run):
            has_failed = w.binary("xor", w.call(I1, "@prepare_once", frame), 1)
            with w.rarely(has_failed):
                w.call(VOID, f"@{interface.name}_destroy", frame)
                w.do(f"ret {_NULL}")
    w.set(frame, abi.THREADS, w.select(w.binary("icmp sgt", threads, 0), threads, cores))
    w.set(frame, abi.PARALLEL_FOR, Operand(POINTER, f"@{PARALLEL_FOR}"))
    w.do(f"ret {frame}")
    return w.definition(f"ptr @{interface.name}_create(i32 %threads)")


def _run(w: _Writer, interface: Interface) -> str:
    layout, signature, words = interface.layout, interface.signature, 1 + interface.rank
    inputs, outputs = Operand(POINTER, "%inputs"), Operand(POINTER, "%outputs")
    for pointer in (_FRAME, *[inputs] * bool(layout.inputs), *[outputs] * bool(layout.outputs)):
        w.return_if(w.is_null(pointer), codes.NULL_ARGUMENT)
    w.return_if(w.binary("icmp eq", w.get(_FRAME, layout.words), 0), codes.OLD_PROCESSOR)
    for n, (slot, spec) in enumerate(zip(layout.inputs, signature.inputs)):
        tensor = w.offset(inputs, "i64", n * words)
        is_missing = w.is_null(data := w.get(tensor, 0, POINTER))
        for axis, wanted in enumerate(spec.sizes):
            size, test = w.get(tensor, 1 + axis), "icmp slt" if wanted is None else "icmp ne"
            w.return_if(w.binary(test, size, wanted or 0), codes.FIRST_BAD_INPUT + n)
            is_missing = w.binary("and", is_missing, w.binary("icmp ne", size, 0))
            w.set(_FRAME, slot + abi.SIZES + axis, size)
        w.return_if(is_missing, codes.NULL_ARGUMENT)
        w.set(_FRAME, slot + abi.ADDRESS, data)
    w.set(_FRAME, abi.STATUS, 0)
    w.external(VOID, abi.ENTRY, _FRAME)
    status = w.cast("trunc", w.get(_FRAME, abi.STATUS), "i32")
    w.return_if(w.binary("icmp eq", status, abi.REFUSED), codes.OUT_OF_MEMORY)
    w.return_if(w.binary("icmp ne", status, 0), w.binary("add", status, interface.first_check - 1))
    for n, (slot, spec) in enumerate(zip(layout.outputs, signature.outputs)):
        w.set(outputs, n * words, w.get(_FRAME, slot + abi.ADDRESS, POINTER))
        for axis in range(len(spec.sizes)):
            w.set(outputs, n * words + 1 + axis, w.get(_FRAME, slot + abi.SIZES + axis))
    w.do(f"ret i32 {codes.OK}")
    return w.definition(f"i32 @{interface.name}_run({_FRAME}, {inputs}, {outputs})")


def _message(w: _Writer, interface: Interface) -> str:
    listed = _table_codes(interface)
    index = w.binary("sub", Operand(I32, "%code"), listed.start)
    index = w.intrinsic("umin", index, literal(I32, len(listed) - 1))
    w.do(f"ret {w.get(Operand(POINTER, '@messages'), w.cast('zext', index, 'i64'), POINTER)}")
    return w.definition(f"ptr @{interface.name}_message(i32 %code)")


def _destroy(w: _Writer, interface: Interface) -> str:
    with w.rarely(w.is_null(_FRAME)):
        w.do("ret void")
    for slot in (*interface.layout.outputs, *interface.layout.buffers):
        w.external(VOID, "free", w.get(_FRAME, slot + abi.ADDRESS, POINTER))
    w.external(VOID, "free", _FRAME)
    w.do("ret void")
    return w.definition(f"void @{interface.name}_destroy({_FRAME})")
