"""Elementary functions of float32 as polynomials. LLVM would call the C library for each lane."""

from collections.abc import Callable

from torchloom.lowering.builder.values import Value

APPROXIMATIONS: dict[str, Callable[..., Value]] = {}
"""By the name of the op that each replaces in loops."""
