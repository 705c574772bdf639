"""What differs between compiling for a CPU and for a GPU."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from xdsl.dialects.builtin import ModuleOp

from torchloom.base.target import CUDA, Target, host
from torchloom.dialects.targets import target_of
from torchloom.lowering.llvm.cpu import emit_llvm
from torchloom.lowering.llvm.grid import emit_grid
from torchloom.runtime import abi
from torchloom.runtime.jit import compile_object
from torchloom.runtime.ptx import compile_ptx


class Code(NamedTuple):
    object: bytes  # for the CPU. With a GPU it computes sizes and launches the kernels.
    layout: abi.FrameLayout
    ptx: str = ""


@dataclass(frozen=True)
class Backend(ABC):
    name: ClassVar[str]
    """As `compile` takes it."""

    target: Target

    @abstractmethod
    def kernels_as_llvm(self, module: ModuleOp) -> str:
        """The LLVM IR for a module of loops."""

    @abstractmethod
    def generate(self, module: ModuleOp) -> Code:
        """The machine code for a module of loops."""


class Cpu(Backend):
    name = "native"

    def kernels_as_llvm(self, module: ModuleOp) -> str:
        return emit_llvm(module)[0]

    def generate(self, module: ModuleOp) -> Code:
        text, layout = emit_llvm(module)
        return Code(compile_object(self.target, [text], [abi.ENTRY]), layout)


class Cuda(Backend):
    name = "cuda"

    def kernels_as_llvm(self, module: ModuleOp) -> str:
        return emit_grid(module)[2]

    def generate(self, module: ModuleOp) -> Code:
        text, layout, kernels = emit_grid(module)
        return Code(compile_object(host(), [text], [abi.ENTRY]), layout, compile_ptx(kernels))


def backend_of(module: ModuleOp) -> Backend:
    target = target_of(module)
    return Cuda(target) if target == CUDA else Cpu(target)
