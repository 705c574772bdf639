"""Makes a program's machine code one kernel at a time, so that threads and a cache can help."""

from collections.abc import Callable, Sequence
from functools import partial

from torchloom.base.target import Target
from torchloom.dialects.plans import Direct, plans_of
from torchloom.lowering.llvm.linker import link
from torchloom.lowering.llvm.module import KERNEL, Part
from torchloom.runtime import abi
from torchloom.runtime.cores import default_threads
from torchloom.runtime.interruptible import map_on_threads
from torchloom.runtime.jit import compile_object

_MOST_THREADS = 8  # Each holds a module's IR, and few programs have work for more.

ObjectCache = Callable[[Sequence[bytes], Callable[[], bytes]], bytes]
"""Gives the object file for a key, which it may have to make."""


def no_cache(key: Sequence[bytes], make: Callable[[], bytes]) -> bytes:
    return make()


def compile_parts(target: Target, parts: Sequence[Part], cache: ObjectCache) -> bytes:
    """One object file for all parts. It is the same on any number of threads."""

    is_brief = {part.text: _needs_few_passes(part) for part in parts}

    def compiled(text: str) -> bytes:
        key = [str(item).encode() for item in (target.triple, target.cpu, is_brief[text], text)]
        return cache(key, partial(compile_object, target, [text], [KERNEL], is_brief[text]))

    # The longest go first, so that the threads end together.
    texts = sorted(is_brief, key=len, reverse=True)
    objects = dict(
        zip(texts, map_on_threads(compiled, texts, min(default_threads(), _MOST_THREADS)))
    )
    return link((objects[part.text], part.rename) for part in parts)


def _needs_few_passes(part: Part) -> bool:
    """LLVM's full pipeline doubles the compile time of these, and makes them no faster."""
    has_product = any(isinstance(plan, Direct) for plan in plans_of(part.function))
    return has_product or part.name == abi.ENTRY
