"""Traces a model again and again, until it is known how far its floats can stay dynamic."""

import traceback
from collections.abc import Callable, Collection
from dataclasses import replace

from torch.export import ExportedProgram

from torchloom.frontend.pytorch.capture.traced_floats import Floats, Plan
from torchloom.frontend.pytorch.capture.tracing import floats_for, users_frame

_MOST_TRACES = 8  # An integer that is computed from another needs one more.


def settled(
    trace: Callable[[Floats], ExportedProgram], positions: Collection[int]
) -> tuple[ExportedProgram, Plan]:
    """The last resort is to pin every float. The model then runs on plain ones, as in eager."""
    plan, place = Plan(), None
    for _ in range(_MOST_TRACES if positions else 0):
        floats, program = floats_for(plan), None
        try:
            program = trace(floats)
        except Exception as error:
            place = users_frame(list(traceback.walk_tb(error.__traceback__))[::-1])
        if not floats.lacking.is_empty:
            plan = _extended(plan, floats.lacking)
        elif program is not None:
            return program, plan
        elif plan.integers:
            plan = replace(plan, integers={}, fixes_integers=True)
        else:
            break
    plan = Plan(dict.fromkeys(positions, place) | plan.pinned)
    return trace(floats_for(plan)), plan


def _extended(plan: Plan, lacking: Plan) -> Plan:
    """Pins only once nothing else is lacking, since the rest may make that needless."""
    if not (lacking.converting or lacking.integers):
        return replace(plan, pinned=plan.pinned | lacking.pinned)
    return replace(
        plan,
        integers=plan.integers | lacking.integers,
        converting=plan.converting | lacking.converting,
    )
