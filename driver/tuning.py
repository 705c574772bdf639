"""Searches for faster plans by timing them.

Each round gives every costly kernel one other plan, and compiles the whole program once. So a
kernel is timed with its real inputs, in the cache that the kernels before it leave.
"""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from torchloom.base.errors import CompileError, InputError
from torchloom.base.progress import Announce, meter
from torchloom.base.target import obstacle_to_running
from torchloom.dialects.functions import entry_function, nested_ops, ops_outside_kernels
from torchloom.dialects.plans import PLAN, PlanAttr, plans_of
from torchloom.dialects.targets import target_of
from torchloom.driver import pipelines
from torchloom.driver.plan_choices import Choices, Plans
from torchloom.driver.signatures import signature_of
from torchloom.lowering.backends import backend_of
from torchloom.lowering.loops.chain import chains_of
from torchloom.lowering.loops.placement import Placement
from torchloom.runtime.arrays import kind_of, scalar_array
from torchloom.runtime.calling import Calling
from torchloom.runtime.cores import default_threads
from torchloom.runtime.native import NativeExecutable
from torchloom.shape_lib.symbolic import Symbol, substitute

_SEARCHED_SHARE = 0.95  # of the program's time
_LEAST_GAIN = 0.98  # A smaller one may be noise.
_FEWEST_RUNS, _TIMING_SECONDS = 5, 0.05


@dataclass(frozen=True)
class Tuning:
    seconds: float
    arguments: Sequence[Any]  # flat
    threads: int | None

    @property
    def key(self) -> str:
        """What the winners depend on, beside the program and the target."""
        sizes = [tuple(x.shape) if hasattr(x, "shape") else x for x in self.arguments]
        return repr((float(self.seconds), sizes, self.threads or default_threads()))


def tune(module: ModuleOp, calling: Calling, tuning: Tuning, announce: Announce) -> None:
    """Replaces plans in `module` by faster ones. No round starts once the time is up."""
    target, start = target_of(module), time.monotonic()
    if obstacle := obstacle_to_running(target.triple, target.features):
        raise CompileError(f"tuning runs the program, which cannot run here: {obstacle}")
    if not _kernels(module):
        return
    original = _Timed(module, {}, calling, tuning)
    searches = _searches(module, original, tuning)
    while (elapsed := time.monotonic() - start) < tuning.seconds:
        if not (trials := {s: plans for s in searches if (plans := s.next_trial())}):
            break
        gain = sum(search.share * (1 - search.relative_time) for search in searches)
        announce(f"tuning {meter(elapsed, tuning.seconds)} {gain:.0%} of the time saved")
        chosen = {n: trials.get(s, s.plans) for s in searches for n in s.calls}
        trial = _Timed(module, chosen, calling, tuning)
        times = _times([original, trial])
        if winners := [search for search in trials if search.is_beaten(*times)]:
            times = _times([original, trial])  # Among many trials, some win once by chance.
            for search in (search for search in winners if search.is_beaten(*times)):
                search.accept(trials[search], search.ratio(*times))
    _set_plans(module, {n: search.plans for search in searches for n in search.calls})


def _kernels(module: ModuleOp) -> list[scf.ExecuteRegionOp]:
    """One for each call that the program makes, in order. A chain's is its last."""
    chains = chains_of(function := entry_function(module))
    ops = (op for op in ops_outside_kernels(function) if op is chains.get(op, [op])[-1])
    return [op for op in ops if isinstance(op, scf.ExecuteRegionOp) and PLAN in op.attributes]


def _set_plans(module: ModuleOp, chosen: Mapping[int, Plans]) -> None:
    kernels: Sequence[Operation] = _kernels(module)
    for n, plans in chosen.items():
        kernels[n].attributes[PLAN] = PlanAttr(plans)


class _Timed:
    """A copy of the program with other plans for some calls. `runs` gives each call's seconds."""

    def __init__(
        self, planned: ModuleOp, chosen: Mapping[int, Plans], calling: Calling, tuning: Tuning
    ) -> None:
        _set_plans(module := planned.clone(), chosen)
        pipelines.run(module, *pipelines.AFTER_PLANS)
        calls = (op for op in nested_ops(entry_function(module)) if isinstance(op, func.CallOp))
        self.callees = [call.callee.string_value() for call in calls]
        code, signature = backend_of(module).generate(module), signature_of(module, calling)
        arrays = [
            (scalar_array(x, spec) if spec.is_scalar else x, spec)
            for x, spec in zip(tuning.arguments, signature.inputs)
        ]
        inputs = [kind_of(x, spec).laid_out(x, spec) for x, spec in arrays]
        executable = NativeExecutable(code.objects, code.layout, signature, tuning.threads)
        self.runs = executable.timed_runs(inputs, len(self.callees))
        try:
            next(self.runs)
        except InputError as error:
            raise CompileError(
                f"cannot tune, as the program refuses its examples: {error}"
            ) from None


def _times(programs: Sequence[_Timed]) -> list[list[float]]:
    """The median seconds of each call. The programs take turns, as a machine's speed drifts."""
    samples: list[list[list[float]]] = [[] for _ in programs]
    end = time.monotonic() + _TIMING_SECONDS
    while len(samples[0]) < _FEWEST_RUNS or time.monotonic() < end:
        for program, own in zip(programs, samples):
            own.append(next(program.runs))
    return [list(map(statistics.median, zip(*own))) for own in samples]


def _searches(module: ModuleOp, original: _Timed, tuning: Tuning) -> list["_Search"]:
    """One for each costly kernel. Equal kernels share theirs."""
    function, [times] = entry_function(module), _times([original])
    placement, ops = Placement(function), _kernels(module)
    regions = (
        op for op in nested_ops(function) if isinstance(op, scf.ExecuteRegionOp) and op.results
    )
    kernels = {op: placement.kernel(op) for op in regions}
    sizes = {
        symbol: size
        for parameter, x in zip(function.args, tuning.arguments)
        for symbol, size in zip(placement.indexing.shape(parameter), getattr(x, "shape", ()))
        if isinstance(symbol, Symbol)
    }
    calls: dict[str, list[int]] = {}
    for n, callee in enumerate(original.callees):
        calls.setdefault(callee, []).append(n)
    shares = [(sum(times[n] for n in own) / sum(times), own) for own in calls.values()]
    searches: list[_Search] = []
    chains = chains_of(function)  # Their plans depend on each other, so they stay as they are.
    for share, own in sorted((x for x in shares if x[0]), reverse=True):
        if sum(search.share for search in searches) < _SEARCHED_SHARE and ops[own[0]] not in chains:
            op = ops[own[0]]
            choices = Choices(kernels[op], backend_of(module), lambda x: substitute(x, sizes))
            searches.append(_Search(own, share, plans_of(op), choices))
    return searches


class _Search:
    """Climbs from a kernel's plan: it tries those near the best so far, one in each round."""

    def __init__(self, calls: list[int], share: float, plans: Plans, choices: Choices) -> None:
        self.calls, self.share, self._choices = calls, share, choices
        self.accept(plans, 1.0)

    def accept(self, plans: Plans, relative_time: float) -> None:
        self.plans, self.relative_time = plans, relative_time
        self._pending = self._choices.near(plans)

    def next_trial(self) -> Plans | None:
        return next(self._pending, None)

    def ratio(self, original: Sequence[float], trial: Sequence[float]) -> float:
        return sum(trial[n] for n in self.calls) / sum(original[n] for n in self.calls)

    def is_beaten(self, original: Sequence[float], trial: Sequence[float]) -> bool:
        return self.ratio(original, trial) < _LEAST_GAIN * self.relative_time
