"""Where a callable's time goes, and whether deferring its work pays."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby

import torch

from torchloom.deferred.layouts import CPU, Layout
from torchloom.deferred.nodes import LITERAL, Op, execute
from torchloom.deferred.segments import Segment

# Rough costs in nanoseconds. They stand in for timings, so that every run decides alike.
_WHOLE_CALL, _WATCHED_CALL, _RECORDED_CALL, _SEGMENT = 500_000, 6_000, 25_000, 50_000
_BYTE = 0.05  # to copy one
_EAGER_ELEMENT = 0.25
_GPU_SHARE = 0.01  # of the CPU's time for a byte or an element
_TRIAL_CALLS = 8
_LONGEST_PAUSE = 1024
_MOST_ENTRIES = 200


@dataclass
class _Entry:
    calls: int = 0
    seconds: float = 0

    def add(self, seconds: float) -> None:
        self.calls += 1
        self.seconds += seconds


def _share(gpu: int) -> float:
    return 1 if gpu == CPU else _GPU_SHARE


class Ledger:
    uses_gpu = False

    def __init__(self) -> None:
        self.calls = _Entry()
        self.unwatched: defaultdict[str, _Entry] = defaultdict(_Entry)  # whole calls, by reason
        self.compiling = self.copying = 0.0
        self.overlap = 0.0  # of the seconds that several threads spent at once
        self._programs: dict[object, tuple[str, _Entry]] = {}
        self._in_eager: defaultdict[tuple[str, str], _Entry] = defaultdict(_Entry)
        self._gain, self._trials = 0.0, 0
        self._pause, self._next_pause = 0, 8 * _TRIAL_CALLS

    def ran_program(
        self, program: object, segment: Segment, result: Layout, seconds: float
    ) -> None:
        if program not in self._programs:
            self._programs[program] = _describe(segment), _Entry()
        self._programs[program][1].add(seconds)
        # A segment without ops rearranges memory, at which eager is slow.
        saved = (segment.work or 3 * result.numel) - result.numel
        self._gain += saved * _EAGER_ELEMENT * _share(result.gpu) - _SEGMENT

    def replayed(self, segment: Segment, reason: str, seconds: float) -> None:
        self._gain -= _SEGMENT
        if reason:
            self.ran_in_eager(_describe(segment), reason, seconds)
        else:
            self.copying += seconds

    def ran_in_eager(self, name: str, reason: str, seconds: float) -> None:
        is_known = len(self._in_eager) < _MOST_ENTRIES or (name, reason) in self._in_eager
        self._in_eager[(name, reason) if is_known else ("others", "various reasons")].add(seconds)

    def copied(self, size: int, seconds: float, gpu: int = CPU) -> None:
        self._gain -= size * _BYTE * _share(gpu)
        self.copying += seconds

    def watched(self, calls: int, recorded: int) -> None:
        """Ends a call. If several in a row have lost time, the next ones run unwatched."""
        self._gain -= _WHOLE_CALL + calls * _WATCHED_CALL + recorded * _RECORDED_CALL
        self._trials += 1
        if self._gain > 0:
            # Credit carries over, so that a random transform may often do nothing.
            self._gain, self._trials = min(self._gain, 1e7), 0
            self._next_pause = 8 * _TRIAL_CALLS
        elif self._trials >= _TRIAL_CALLS:
            self._gain, self._trials, self._pause = 0, 0, self._next_pause
            self._next_pause = min(4 * self._next_pause, _LONGEST_PAUSE)

    def pauses(self) -> bool:
        """Whether the call that is about to begin runs unwatched."""
        if self.uses_gpu and torch.cuda.is_current_stream_capturing():
            return False  # A replay costs the host nothing.
        self._pause -= 1
        return self._pause >= 0

    def computing(self) -> float:
        entries = (*(entry for _, entry in self._programs.values()), *self._in_eager.values())
        return sum(entry.seconds for entry in entries) + self.compiling + self.copying

    def report(self) -> str:
        calls = self.calls.calls
        if not calls:
            return "No calls yet."
        unwatched = sum(entry.seconds for entry in self.unwatched.values())
        rest = self.calls.seconds - self.computing() + self.overlap - unwatched

        def line(seconds: float, text: str, count: int | None = None) -> str:
            runs = "" if count is None else f"{count} x"
            return f"{seconds / calls * 1e3:9.3f} ms {runs:>9}  {text}"

        def section(title: str, entries: list[tuple[str, _Entry]]) -> list[str]:
            entries.sort(key=lambda pair: -pair[1].seconds)
            lines = [line(entry.seconds, text, entry.calls) for text, entry in entries]
            return ["", title, *lines] if lines else []

        in_eager = [(f"{name}: {why}", entry) for (name, why), entry in self._in_eager.items()]
        in_eager += [(f"the whole call: {why}", entry) for why, entry in self.unwatched.items()]
        each = (self.calls.seconds - self.compiling) / calls * 1e3
        return "\n".join(
            [
                f"{calls} call{'s' * (calls != 1)} took {each:.3f} ms on average. "
                f"Compiling took another {self.compiling:.1f} s in all.",
                "Each time below is its share of an average call.",
                *section(f"Compiled programs: {len(self._programs)}", [*self._programs.values()]),
                *section("In eager", in_eager),
                "",
                "Other",
                line(self.copying, "copies of inputs and results"),
                line(rest, "Python, with small tensors, other libraries and recording"),
            ]
        )


def _describe(segment: Segment) -> str:
    """Such as "uint8 -> to_copy, mul, sub, div -> float32"."""
    ops: list[Op] = []
    execute(tuple(segment.instructions), lambda op: None, lambda op, operands: ops.append(op))
    targets = (x.target.removeprefix("torchloom.") for x in ops if x.passes and x.target != LITERAL)
    names = [name for name, _ in groupby(x.partition(".")[0].strip("_") for x in targets)]
    shown = names if len(names) <= 8 else [*names[:6], f"and {len(names) - 6} more"]
    before, after = (str(segment.instructions[n][0].dtype).removeprefix("torch.") for n in (0, -1))
    return f"{before} -> {', '.join(shown) or 'copy'} -> {after}"
