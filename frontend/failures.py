"""Puts what `torch.export` raises into the user's terms."""

import re
import traceback
from types import FrameType

import torch

from torchloom.errors import Diagnostic
from torchloom.frontend.tracing import MODIFIES_OTHERS, TracedModel, users_frame

_NESTS = "but must be a tensor, a number, or a tuple, list or dict of those"
_REWORDINGS = {
    r"is mutated in the forward method": MODIFIES_OTHERS,
    r"expected compiled_fn to be": "the model modifies an input that shares memory; use a copy",
    r"Unsupported input type <class '(.*?)'>": rf"an example is of type \1, {_NESTS}",
    r"Found <class '(.*?)'> in output": rf"a result is of type \1, {_NESTS}",
    r"\.numpy\(\) is not supported": "NumPy cannot be compiled; use PyTorch's functions on tensors",
    r"higher order operator": "torch.cond and its like are not supported; use torch.where",
    r"^(\d+) not in range \[(\d+), int_oo\]": r"an example has the size \1, but its Dim has min=\2",
    r"^(\d+) not in range (\[.*\])": r"an example has the size \1, but its Dim has the range \2",
    r"You marked (\w+) as dynamic but .* constant \((\d+)\)": (
        r"dynamic_shapes has the Dim '\1', but the model works only where that is \2"
    ),
    r"(?s)^Constraints violated \((.*?)\)!.*Suggested fixes:(.*)": (
        r"the model does not work for all values of \1; use Dim.DYNAMIC, or write:\2"
    ),
    r"^Constraints violated": "the model fails for some sizes in dynamic_shapes; use Dim.AUTO",
}


def explain(error: Exception) -> Diagnostic:
    if isinstance(error, RecursionError):
        return Diagnostic("the model, or its arguments or results, are nested too deeply")
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    is_in_model = any(frame.f_code is TracedModel.forward.__code__ for frame, _ in frames)
    place = (users_frame(frames) if is_in_model else None) or ()
    reason = re.split(r"\n\n|\nFor more information", str(error).strip())[0]
    for pattern, wording in _REWORDINGS.items():
        if match := re.search(pattern, reason):
            return Diagnostic(match.expand(wording), *place)
    # Export sees all of the examples as one argument of `TracedModel`.
    reason = reason.replace("`inputs", "`example_inputs")
    reason = re.sub(r"`(example_inputs|dynamic_shapes)\[0\]", r"`\1", reason)
    if isinstance(error, TypeError) and not place and " positional argument" in reason:
        return Diagnostic(f"example_inputs must hold the model's arguments, but {reason}")
    layer = _layer([frame for frame, _ in frames])
    return Diagnostic(f"cannot capture the model{layer}: {type(error).__name__}: {reason}", *place)


def _layer(frames: list[FrameType]) -> str:
    """Which of PyTorch's layers failed: in a `Sequential` or a loop, no line tells."""
    selves = (frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "forward")
    layer = next((x for x in selves if isinstance(x, torch.nn.Module)), None)
    if layer is None or not type(layer).__module__.startswith("torch.nn."):
        return ""
    return f" at {type(layer).__name__}({layer.extra_repr()})"
