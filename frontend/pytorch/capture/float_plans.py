"""Traces a model again and again, until it is known how far its numbers can stay dynamic."""

import traceback
from collections.abc import Callable, Collection
from dataclasses import replace

from torch.export import ExportedProgram

from torchloom.frontend.pytorch.capture.joined_values import NotJoinedError
from torchloom.frontend.pytorch.capture.traced_floats import Floats, Plan
from torchloom.frontend.pytorch.capture.tracing import floats_for, users_frame

# An integer that is computed from another needs one more, and so does a `len` of a size from data.
_MOST_TRACES = 12


def settled(
    trace: Callable[[Floats], ExportedProgram], positions: Collection[int], known: Plan
) -> tuple[ExportedProgram, Plan]:
    """The last resort is to pin every float, and every converted size.

    The model then runs on plain ones, as in eager. `known` is the plan of an earlier side.
    """
    plan, place = Plan(converting=known.converting, converts_data=known.converts_data), None
    for _ in range(_MOST_TRACES):
        floats, program = floats_for(plan), None
        try:
            program = trace(floats)
        except Exception as error:
            has_last_resort = positions or (plan.converting and not plan.converts_data)
            if isinstance(error, NotJoinedError) or (
                floats.lacking.is_empty and not has_last_resort
            ):
                raise
            place = users_frame(list(traceback.walk_tb(error.__traceback__))[::-1])
        if not floats.lacking.is_empty:
            plan = _extended(plan, floats.lacking)
        elif program is not None:
            return program, plan
        elif positions and plan.converting and not (plan.fixes_sizes or plan.converts_data):
            plan = replace(plan, fixes_sizes=True)
        elif plan.integers:
            plan = replace(plan, integers={}, fixes_integers=True)
        else:
            break
    converting = plan.converting if plan.converts_data else {}
    pinned = dict.fromkeys(positions, place) | plan.pinned
    plan = Plan(pinned, fixes_sizes=not converting, converting=converting)
    return trace(floats_for(plan)), plan


def _extended(plan: Plan, lacking: Plan) -> Plan:
    """Pins only once nothing else is lacking, since the rest may make that needless."""
    if not (lacking.converting or lacking.integers):
        return replace(plan, pinned=plan.pinned | lacking.pinned)
    return replace(
        plan,
        integers=plan.integers | lacking.integers,
        converting=plan.converting | lacking.converting,
        converts_data=plan.converts_data or lacking.converts_data,
    )
