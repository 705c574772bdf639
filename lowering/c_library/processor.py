"""Asks the processor whether it has a target's features, in LLVM IR that any processor runs."""

from torchloom.base.target import Target
from torchloom.lowering.llvm.writer import (
    I1,
    I32,
    I64,
    VOID,
    FunctionWriter,
    Operand,
    Type,
    literal,
)

CHECK = "@has_features"

_EAX, _EBX, _ECX = range(3)
_EXTENDED = 0x8000_0001

# The bit for each feature, by `cpuid` leaf and register. For xsave it is OSXSAVE, which says that
# the operating system has enabled it.
_BITS = {
    (1, _ECX): {"sse3": 0, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20}
    | {"movbe": 22, "popcnt": 23, "xsave": 27, "avx": 28, "f16c": 29},
    (7, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512cd": 28}
    | {"avx512bw": 30, "avx512vl": 31},
    (_EXTENDED, _ECX): {"sahf": 0, "lzcnt": 5},
}
_FEATURE_BITS = {
    name: (source, bit) for source, bits in _BITS.items() for name, bit in bits.items()
}

# Wide registers work only if the operating system saves them, which these bits of XCR0 tell.
_SAVED_STATE = {"avx": 0b110, "avx512f": 0b1110_0000}

# `void cpuid(int leaf, int registers[3])`. LLVM has no intrinsic for it, and llvmlite can read
# inline assembly only for the machine that it runs on.
_CPUID = bytes.fromhex(
    "53"  # push rbx
    "89f8"  # mov eax, edi
    "31c9"  # xor ecx, ecx
    "0fa2"  # cpuid
    "8906"  # mov [rsi], eax
    "895e04"  # mov [rsi + 4], ebx
    "894e08"  # mov [rsi + 8], ecx
    "5b"  # pop rbx
)


def baseline_attributes(target: Target) -> str:
    """Keeps a function to the instructions that every processor of the architecture has."""
    return '"target-cpu"="x86-64"' if target.is_x86 else ""


def emit_check(w: FunctionWriter, target: Target) -> str:
    """Defines `CHECK`, which gives whether code for `target` can run."""
    if target.features:
        _require_features(w, target.features)
    w.do("ret i1 true")
    check = w.definition(f"internal i1 {CHECK}() {baseline_attributes(target)}")
    return f"{check}\n{_cpuid_definition()}" if target.features else check


def _cpuid_definition() -> str:
    code = f"[{len(_CPUID)} x i8] [{', '.join(f'i8 {byte}' for byte in _CPUID)}]"
    # LLVM emits prologue data verbatim. The attributes keep it from optimizing on the empty body.
    attributes = "naked noinline optnone"
    return f"define internal void @cpuid(i32, ptr) {attributes} prologue {code} {{ ret void }}"


def _require_features(w: FunctionWriter, features: frozenset[str]) -> None:
    registers = w.stack_memory(Type("[3 x i32]"))

    def cpuid(leaf: int, register: int) -> Operand:
        w.call(VOID, "@cpuid", literal(I32, leaf), registers)
        return w.let(I32, f"load i32, {w.offset(registers, 'i32', register)}")

    def require(condition: Operand) -> None:
        with w.rarely(w.binary("xor", condition, 1)):
            w.do(f"ret {literal(I1, 0)}")

    def require_bits(word: Operand, bits: int) -> None:
        require(w.binary("icmp eq", w.binary("and", word, bits), bits))

    needed = [_FEATURE_BITS[name] for name in features]
    for leaf, register in sorted({source for source, _ in needed}):
        # `cpuid` answers an unsupported leaf with another leaf's data, so check the highest first.
        require(w.binary("icmp uge", cpuid(leaf & 0x8000_0000, _EAX), leaf))
        bits = sum(1 << bit for source, bit in needed if source == (leaf, register))
        require_bits(cpuid(leaf, register), bits)
    if state := sum(_SAVED_STATE.get(name, 0) for name in features):
        require_bits(w.external(I64, "llvm.x86.xgetbv", literal(I32, 0)), state)
