"""Asks the processor whether it has a target's features, in LLVM IR that any processor runs."""

from torchloom.base.target import AT_HWCAP, HWCAP_ASIMDDP, Target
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

# The bit for each feature, by `cpuid` leaf, subleaf and register. For xsave it is OSXSAVE, which
# says that the operating system has enabled it.
_BITS = {
    (1, 0, _ECX): {"sse3": 0, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20}
    | {"movbe": 22, "popcnt": 23, "xsave": 27, "avx": 28, "f16c": 29},
    (7, 0, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512cd": 28}
    | {"avx512bw": 30, "avx512vl": 31},
    (7, 0, _ECX): {"avx512vnni": 11},
    (7, 1, _EAX): {"avxvnni": 4},
    (_EXTENDED, 0, _ECX): {"sahf": 0, "lzcnt": 5},
}
_FEATURE_BITS = {
    name: (source, bit) for source, bits in _BITS.items() for name, bit in bits.items()
}

# Wide registers work only if the operating system saves them, which these bits of XCR0 tell.
_SAVED_STATE = {"avx": 0b110, "avx512f": 0b1110_0000}

# `void cpuid(int leaf, int registers[3], int subleaf)`. LLVM has no intrinsic for it, and llvmlite
# can read inline assembly only for the machine that it runs on.
_CPUID = bytes.fromhex(
    "53"  # push rbx
    "89f8"  # mov eax, edi
    "89d1"  # mov ecx, edx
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
    uses_cpuid = target.is_x86 and target.features
    if uses_cpuid:
        _require_x86_features(w, target.features)
    elif target.has_byte_dot:
        _require_bits(w, w.external(I64, "getauxval", literal(I64, AT_HWCAP)), HWCAP_ASIMDDP)
    w.do("ret i1 true")
    check = w.definition(f"internal i1 {CHECK}() {baseline_attributes(target)}")
    return f"{check}\n{_cpuid_definition()}" if uses_cpuid else check


def _cpuid_definition() -> str:
    code = f"[{len(_CPUID)} x i8] [{', '.join(f'i8 {byte}' for byte in _CPUID)}]"
    # LLVM emits prologue data verbatim. The attributes keep it from optimizing on the empty body.
    attributes = "naked noinline optnone"
    return f"define internal void @cpuid(i32, ptr, i32) {attributes} prologue {code} {{ ret void }}"


def _require(w: FunctionWriter, condition: Operand) -> None:
    with w.rarely(w.binary("xor", condition, 1)):
        w.do(f"ret {literal(I1, 0)}")


def _require_bits(w: FunctionWriter, word: Operand, bits: int) -> None:
    _require(w, w.binary("icmp eq", w.binary("and", word, bits), bits))


def _require_x86_features(w: FunctionWriter, features: frozenset[str]) -> None:
    registers = w.stack_memory(Type("[3 x i32]"))

    def cpuid(leaf: int, subleaf: int, register: int) -> Operand:
        w.call(VOID, "@cpuid", literal(I32, leaf), registers, literal(I32, subleaf))
        return w.let(I32, f"load i32, {w.offset(registers, 'i32', register)}")

    needed = [_FEATURE_BITS[name] for name in features]
    for word in sorted({source for source, _ in needed}):
        # `cpuid` answers an unsupported leaf with another leaf's data, so check the highest first.
        # An unsupported subleaf of leaf 7 gives zeros.
        _require(w, w.binary("icmp uge", cpuid(word[0] & 0x8000_0000, 0, _EAX), word[0]))
        _require_bits(w, cpuid(*word), sum(1 << bit for source, bit in needed if source == word))
    if state := sum(_SAVED_STATE.get(name, 0) for name in features):
        _require_bits(w, w.external(I64, "llvm.x86.xgetbv", literal(I32, 0)), state)
