"""The processor that code is made for."""

from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: frozenset[str]

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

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

    def lanes(self, element_bytes: int) -> int:
        return self.vector_bytes // element_bytes


@cache
def host() -> Target:
    features = frozenset(name for name, on in llvm.get_host_cpu_features().items() if on)
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
