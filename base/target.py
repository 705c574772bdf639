"""The processors that code is made for."""

import ctypes
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm

from torchloom.base.errors import CompileError

NATIVE = "native"
CACHE_LINE_BYTES = 64
BYTE_DOTS = frozenset({"avxvnni", "avx512vnni", "dotprod"})
"""The features that add four products of bytes to a sum of 32 bits, in one instruction."""
AT_HWCAP, HWCAP_ASIMDDP = 16, 1 << 20
"""Where Linux says whether an Arm processor has `dotprod`: a key of `getauxval`, and its bit."""
_LINUX = r"(x86-64|\w+)((-\w+)?-linux(-gnu)?)?"


@dataclass(frozen=True)
class Target:
    """A level of an architecture. Code uses only its `features`, whatever it is tuned for."""

    name: str
    triple: str
    cpu: str
    features: frozenset[str]
    tuning: str = "generic"
    # Plans assume caches that are small for any of these levels, so that a program that is
    # compiled on one machine is as fast on the next.
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10

    @property
    def architecture(self) -> str:
        return architecture_of(self.triple)

    @property
    def is_x86(self) -> bool:
        return self.architecture == "x86_64"

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx2" in self.features else 16

    @property
    def registers(self) -> int:
        """How many vector registers there are."""
        return 16 if self.is_x86 and "avx512f" not in self.features else 32

    @property
    def converts_float16(self) -> bool:
        return not self.is_x86 or "f16c" in self.features

    @property
    def shuffles_bytes(self) -> bool:
        """Whether one instruction picks bytes by a vector of indices."""
        return self.architecture == "aarch64" or "ssse3" in self.features

    @property
    def has_byte_dot(self) -> bool:
        return bool(self.features & BYTE_DOTS)

    @property
    def prefers_unsigned(self) -> bool:
        """Whether the instructions that multiply bytes by signed weights take unsigned inputs."""
        return self.is_x86

    @property
    def multiplies_byte_pairs(self) -> bool:
        """Whether one instruction adds two products of bytes. It saturates at 16 bits."""
        return "ssse3" in self.features

    def without_byte_dot(self) -> "Target":
        name = self.name.rpartition("-")[0] if self.has_byte_dot else self.name
        return replace(self, name=name, features=self.features - BYTE_DOTS)

    def lanes(self, element_bytes: int) -> int:
        return self.vector_bytes // element_bytes


def architecture_of(triple: str) -> str:
    name = triple.partition("-")[0]
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)


def _x86_levels() -> list[Target]:
    added = {
        "x86-64": "",
        "x86-64-v2": "cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3",
        "x86-64-v3": "avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave",
        "x86-64-v4": "avx512bw avx512cd avx512dq avx512f avx512vl",
    }
    features: frozenset[str] = frozenset()
    return [
        Target(name, "x86_64-unknown-linux-gnu", name, features := features | {*new.split()})
        for name, new in added.items()
    ]


def _with_byte_dots(*levels: Target) -> Iterator[Target]:
    extensions = {
        "x86-64-v3": ("vnni", "avxvnni"),
        "x86-64-v4": ("vnni", "avx512vnni"),
        "aarch64": ("dotprod", "dotprod"),
    }
    for level in levels:
        yield level
        if level.name in extensions:
            suffix, feature = extensions[level.name]
            yield replace(level, name=f"{level.name}-{suffix}", features=level.features | {feature})


_AARCH64 = Target("aarch64", "aarch64-unknown-linux-gnu", "generic", frozenset())
TARGETS = {target.name: target for target in _with_byte_dots(*_x86_levels(), _AARCH64)}
"""By name, and from the slowest of an architecture to the fastest."""

CUDA = Target("cuda", "nvptx64-nvidia-cuda", "sm_80", frozenset())


@cache
def host_features() -> frozenset[str]:
    features = dict(llvm.get_host_cpu_features())
    if sys.platform == "linux" and architecture_of(llvm.get_process_triple()) == "aarch64":
        # LLVM does not look for this one.
        features["dotprod"] = ctypes.CDLL(None).getauxval(AT_HWCAP) & HWCAP_ASIMDDP
    return frozenset(name for name, on in features.items() if on)


@cache
def host() -> Target:
    triple = llvm.get_process_triple()
    levels = [
        target
        for target in TARGETS.values()
        if target.architecture == architecture_of(triple) and target.features <= host_features()
    ]
    if not levels:
        raise CompileError(f"there is no native back end for {triple}; try the interpreter")
    return replace(levels[-1], triple=triple, tuning=llvm.get_host_cpu_name())


def target_named(platform: str | None, cpu: str | None) -> str | None:
    """`NATIVE` or a key of `TARGETS`, for an architecture or a triple and a level, if any."""
    if platform in TARGETS and platform.startswith("x86-64") and cpu is None:
        return platform
    architecture = architecture_of(platform.replace("x86-64", "x86_64")) if platform else None
    known = {target.architecture for target in TARGETS.values()}
    if platform and (architecture not in known or not re.fullmatch(_LINUX, platform)):
        raise CompileError(f"the target must be x86_64 or aarch64 on Linux, but is {platform!r}")
    if not (platform or cpu) or (cpu == NATIVE and architecture in (None, host().architecture)):
        return cpu
    levels = [t for t in TARGETS.values() if architecture in (None, t.architecture)]
    if cpu in (None, "generic"):
        return next(
            t.name for t in levels if t.architecture == (architecture or host().architecture)
        )
    if cpu not in [target.name for target in levels]:
        choices = ", ".join(["generic", *(target.name for target in levels)])
        raise CompileError(f"the cpu must be one of {choices}, but is {cpu!r}")
    return cpu


def obstacle_to_running(triple: str, features: frozenset[str]) -> str | None:
    """Why code that was made for these cannot run in this process, if it cannot."""

    def platform(triple: str) -> str:
        system = triple.split("-")[2:3] or ["unknown"]
        return f"{architecture_of(triple)} {system[0].rstrip('0123456789.')}"

    if platform(triple) != (own := platform(llvm.get_process_triple())):
        return f"its code is for {platform(triple)}, and this is {own}"
    if lacking := features - host_features():
        return f"its code needs {', '.join(sorted(lacking))}, which this processor lacks"
    return None
