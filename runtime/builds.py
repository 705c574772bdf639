"""An executable, with all that a program needs to call it and to save it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torchloom.base.errors import CompileError
from torchloom.base.options import check_platform
from torchloom.base.target import obstacle_to_running
from torchloom.runtime.arrays import NumpyArrays
from torchloom.runtime.calling import Calling
from torchloom.runtime.native import NativeExecutable
from torchloom.runtime.saved import MachineCode, Source
from torchloom.runtime.signature import Signature
from torchloom.runtime.threads import offer_pool


class Executable(Protocol):
    signature: Signature

    def run(self, inputs: Sequence[tuple[Any, int]], arrays: NumpyArrays) -> list[Any]: ...


class Build(NamedTuple):
    executable: Executable
    calling: Calling
    source: Source | None
    code: MachineCode | None  # only for the native back end
    backend: str
    threads: int | None


def native_build(
    code: MachineCode, calling: Calling, threads: int | None, source: Source | None
) -> Build:
    check_platform()
    if obstacle := obstacle_to_running(code.triple, code.features):
        raise CompileError(f"the program cannot run here: {obstacle}")
    if code.pool:
        offer_pool(code.pool)
    executable = NativeExecutable(code.objects, code.layout, code.signature, threads)
    return Build(executable, calling, source, code, "native", threads)
