"""Makes a program's machine code one kernel at a time, so that threads and a cache can help."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from hashlib import sha256

from torchloom.base.target import Target
from torchloom.dialects.plans import Direct, plans_of
from torchloom.lowering.llvm.module import KERNEL, Part
from torchloom.runtime import abi
from torchloom.runtime.cores import default_threads
from torchloom.runtime.interruptible import map_on_threads
from torchloom.runtime.jit import compile_object

_MOST_THREADS = 8  # Each holds a module's IR, and few programs have work for more.
_QUOTED_SYMBOL = re.compile(r'@"([^"]+)"')

ObjectCache = Callable[[Sequence[bytes], Callable[[], bytes]], bytes]
"""Gives the object file for a key, which it may have to make."""


def no_cache(key: Sequence[bytes], make: Callable[[], bytes]) -> bytes:
    return make()


def compile_parts(target: Target, parts: Sequence[Part], cache: ObjectCache) -> tuple[bytes, ...]:
    """An object file for each part that differs from the others, with the entry's first."""
    # A kernel is named after its code, so that its object file fits into any program.
    symbols = {
        part.name: f"{KERNEL}_{sha256(part.text.encode()).hexdigest()[:32]}" for part in parts
    }
    symbols |= {abi.ENTRY: abi.ENTRY, abi.PREPARE: abi.PREPARE}
    distinct = list({symbols[part.name]: part for part in parts}.values())

    def compiled(part: Part) -> bytes:
        names, is_brief = symbols | {KERNEL: symbols[part.name]}, _needs_few_passes(part)
        text = _QUOTED_SYMBOL.sub(lambda found: f'@"{names.get(found[1], found[1])}"', part.text)
        text = _without_repeated_declarations(text)
        key = [str(item).encode() for item in (target.triple, target.cpu, is_brief, text)]
        return cache(key, partial(compile_object, target, [text], [names[KERNEL]], is_brief))

    # The longest go first, so that the threads end together.
    queue = sorted(distinct, key=lambda part: -len(part.text))
    objects = map_on_threads(compiled, queue, min(default_threads(), _MOST_THREADS))
    by_name = {part.name: code for part, code in zip(queue, objects)}
    return tuple(by_name[part.name] for part in distinct)


def _without_repeated_declarations(text: str) -> str:
    """Functions that differ in MLIR may have equal code, and then have one name."""
    lines = text.splitlines()
    declarations = dict.fromkeys(line for line in lines if line.startswith("declare "))
    return "\n".join([*(line for line in lines if line not in declarations), *declarations])


def _needs_few_passes(part: Part) -> bool:
    """LLVM's full pipeline doubles the compile time of these, and makes them no faster."""
    has_product = any(isinstance(plan, Direct) for plan in plans_of(part.function))
    return has_product or part.runs_once or part.name == abi.ENTRY
