"""Writes each kernel's plan into the IR. A plan that is there already is checked and kept."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from torchloom.base.errors import CompileError
from torchloom.dialects.functions import ops_outside_kernels, preparation
from torchloom.dialects.kernels import functions_on_tensors
from torchloom.dialects.locations import blaming, diagnostic
from torchloom.dialects.loom import VIEW, ConvolutionOp
from torchloom.dialects.plans import PLAN, PlanAttr, plans_of
from torchloom.lowering.backends import Backend, CpuOnce, backend_of
from torchloom.lowering.loops.chain import ChainSchedule, Link, chain_from, chains_of
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.placement import Placement
from torchloom.lowering.loops.schedule import schedules_of
from torchloom.lowering.planning.chains import plan_chain


@dataclass(frozen=True)
class PlanKernels(ModulePass):
    """Chooses tiles, vectors and threads for each kernel that has no plan yet."""

    name = "loom-plan-kernels"

    l1_bytes: int = field(default=0, metadata={"help": "the L1 data cache; 0 is the target's"})
    l2_bytes: int = field(default=0, metadata={"help": "the L2 cache; 0 is the target's"})

    def __post_init__(self) -> None:
        if not all(size == 0 or 2**10 <= size <= 2**30 for size in vars(self).values()):
            raise ValueError("the size of a cache must be from 2^10 to 2^30 bytes")

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        caches = {name: size for name, size in vars(self).items() if size}
        usual = backend_of(module)
        usual = replace(usual, target=replace(usual.target, **caches))
        for function in functions_on_tensors(module):
            backend = CpuOnce(usual.target) if function is preparation(module) else usual
            placement, free = Placement(function), set[Operation]()
            kernels: dict[Operation, Kernel] = {}
            for op in ops_outside_kernels(function):
                if isinstance(op, scf.ExecuteRegionOp) and VIEW in op.attributes:
                    placement.place_view(op)
                elif isinstance(op, scf.ExecuteRegionOp) and op.results:
                    if not any(PLAN in holder.attributes for holder in op.walk()):
                        free.add(op)
                    with blaming(op):
                        kernels[op] = placement.kernel(op)
                        _plan(op, kernels[op], backend)
            written = chains_of(function)
            for op in (op for op, chain in written.items() if op is chain[0]):
                with blaming(op):
                    ChainSchedule(_links(written[op], kernels), backend.schedules)
            _plan_chains(kernels, free.difference(written), backend)


def _plan(op: scf.ExecuteRegionOp, kernel: Kernel, backend: Backend) -> None:
    # A plan may have been written on an op before that joined the kernel.
    holders = [holder for holder in (op, *kernel.ops) if PLAN in holder.attributes]
    if len(holders) > 1:
        raise CompileError(diagnostic(holders[1], "its kernel has another plan already"))
    if 0 in kernel.shape:
        return
    if not holders:
        op.attributes[PLAN] = PlanAttr(tuple(backend.plan(kernel)))
        return
    with blaming(holders[0]):
        schedules_of(kernel, plans_of(holders[0]), backend.schedules)
    op.attributes[PLAN] = holders[0].attributes.pop(PLAN)


def _plan_chains(
    kernels: Mapping[Operation, Kernel], free: set[Operation], backend: Backend
) -> None:
    """Plans `free` kernels again where they had better form a chain."""
    for first in (op for op in kernels if isinstance(kernels[op].anchor, ConvolutionOp)):
        with suppress(CompileError):  # Most products can start no chain.
            chain = chain_from(first)
            if free >= set(chain) and (links := plan_chain(_links(chain, kernels), backend.costs)):
                ChainSchedule(links, backend.schedules)
                free.difference_update(chain)
                for op, link in zip(chain, links):
                    op.attributes[PLAN] = PlanAttr(link.plans)


def _links(chain: Sequence[Operation], kernels: Mapping[Operation, Kernel]) -> list[Link]:
    return [Link(kernels[op], plans_of(op), op.results) for op in chain]
