"""What differs between compiling for a CPU and for a GPU."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from torchloom.base.target import CUDA, Target, host
from torchloom.dialects import plans
from torchloom.dialects.functions import functions
from torchloom.dialects.loom import (
    ConvolutionOp,
    ScatterOp,
    SeparableOp,
    SortOp,
    SpreadOp,
    SuppressOp,
)
from torchloom.dialects.loom_external import ExternalOp
from torchloom.dialects.targets import required_target, target_of
from torchloom.lowering.llvm.cpu import emit_llvm, emit_parts
from torchloom.lowering.llvm.grid import emit_grid
from torchloom.lowering.llvm.objects import ObjectCache, compile_parts, no_cache
from torchloom.lowering.loops.depthwise import DepthwiseSchedule
from torchloom.lowering.loops.direct import DirectSchedule
from torchloom.lowering.loops.grid import GridSchedule
from torchloom.lowering.loops.grid_tiles import StagedSchedule
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.pointwise import PointwiseSchedule, TransposedSchedule
from torchloom.lowering.loops.scatter import ScatterSchedule
from torchloom.lowering.loops.schedule import Schedules
from torchloom.lowering.loops.separable import SeparableSchedule
from torchloom.lowering.loops.sort import SortSchedule
from torchloom.lowering.loops.spread import SpreadSchedule
from torchloom.lowering.loops.suppress import SuppressSchedule
from torchloom.lowering.loops.winograd import WinogradSchedule
from torchloom.lowering.planning.convolution import plan_convolution
from torchloom.lowering.planning.costs import Costs, GpuCosts, OnceCosts
from torchloom.lowering.planning.grid import plan_grid
from torchloom.lowering.planning.pointwise import (
    plan_pointwise,
    plan_scatter,
    plan_sort,
    plan_suppress,
)
from torchloom.lowering.planning.separable import plan_separable
from torchloom.lowering.planning.spread import plan_spread
from torchloom.runtime import abi
from torchloom.runtime.jit import compile_object
from torchloom.runtime.ptx import compile_ptx, math_library_digest


class Code(NamedTuple):
    objects: tuple[bytes, ...]  # for the CPU. With a GPU they compute sizes and launch the kernels.
    layout: abi.FrameLayout
    processor: Target  # the oldest that can run the objects
    ptx: str = ""


@dataclass(frozen=True)
class Backend(ABC):
    name: ClassVar[str]
    """As `compile` takes it."""
    schedules: ClassVar[Schedules]
    unscheduled: ClassVar[type[Operation]]
    """The form of a convolution that is for the other back end."""

    target: Target

    @property
    @abstractmethod
    def costs(self) -> Costs: ...

    @abstractmethod
    def plan(self, kernel: Kernel) -> list[plans.Plan]:
        """The alternatives for a kernel, in the order in which their conditions are tried."""

    @abstractmethod
    def kernels_as_llvm(self, module: ModuleOp) -> str:
        """The LLVM IR for a module of loops."""

    @abstractmethod
    def generate(self, module: ModuleOp, cache: ObjectCache = no_cache) -> Code:
        """The machine code for a module of loops."""


class Cpu(Backend):
    name = "native"
    unscheduled = ExternalOp
    schedules: ClassVar[Schedules] = {
        plans.Pointwise: PointwiseSchedule,
        plans.Transposed: TransposedSchedule,
        plans.Separable: SeparableSchedule,
        plans.Direct: DirectSchedule,
        plans.Winograd: WinogradSchedule,
        plans.Depthwise: DepthwiseSchedule,
        plans.Scatter: ScatterSchedule,
        plans.Spread: SpreadSchedule,
        plans.Sort: SortSchedule,
        plans.Suppress: SuppressSchedule,
    }

    @property
    def costs(self) -> Costs:
        return Costs(self.target)

    def plan(self, kernel: Kernel) -> list[plans.Plan]:
        match kernel.anchor:
            case SeparableOp() as op:
                return plan_separable(kernel, op, self.costs)
            case ConvolutionOp() as op:
                return plan_convolution(kernel, op, self.costs)
            case ScatterOp() as op:
                return plan_scatter(kernel, op, self.costs)
            case SpreadOp() as op:
                return plan_spread(kernel, op, self.costs)
            case SortOp() as op:
                return plan_sort(kernel, op, self.costs)
            case SuppressOp():
                return plan_suppress(kernel, self.costs)
        return plan_pointwise(kernel, self.costs)

    def kernels_as_llvm(self, module: ModuleOp) -> str:
        return emit_llvm(module)[0]

    def generate(self, module: ModuleOp, cache: ObjectCache = no_cache) -> Code:
        required = required_target(module)
        if len(list(functions(module))) > 2:  # `main`, and several kernels
            parts, layout = emit_parts(module, required)
            return Code(compile_parts(self.target, parts, cache), layout, required)
        text, layout = emit_llvm(module, required)
        code = compile_object(self.target, [text], [abi.ENTRY, abi.PREPARE])
        return Code((code,), layout, required)


class CpuOnce(Cpu):
    """Plans the kernels that prepare weights."""

    @property
    def costs(self) -> Costs:
        return OnceCosts(self.target)


class Cuda(Backend):
    name = "cuda"
    unscheduled = ConvolutionOp
    schedules: ClassVar[Schedules] = {plans.Grid: GridSchedule, plans.Staged: StagedSchedule}

    @property
    def costs(self) -> GpuCosts:
        return GpuCosts(self.target)

    def plan(self, kernel: Kernel) -> list[plans.Plan]:
        return plan_grid(kernel, self.costs)

    def kernels_as_llvm(self, module: ModuleOp) -> str:
        return emit_grid(module)[2]

    def generate(self, module: ModuleOp, cache: ObjectCache = no_cache) -> Code:
        text, layout, kernels = emit_grid(module)
        code = compile_object(host(), [text], [abi.DEVICE_ENTRY])
        # Programs that differ only in their weights share this.
        key = [math_library_digest().encode(), kernels.encode()]
        ptx = cache(key, lambda: compile_ptx(kernels).encode()).decode()
        return Code((code,), layout, host(), ptx)


def backend_of(module: ModuleOp) -> Backend:
    target = target_of(module)
    return Cuda(target) if target == CUDA else Cpu(target)
