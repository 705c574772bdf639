"""Rewords the errors of `torch.export` in the user's terms."""

import re
import traceback
from numbers import Real
from types import FrameType

import torch

from torchloom.base.errors import Diagnostic
from torchloom.base.torch_internals import pytree
from torchloom.base.torch_numbers import examples_of_symbols, symbols_named
from torchloom.frontend.pytorch.capture.arguments import SHAPES_ADVICE
from torchloom.frontend.pytorch.capture.tracing import (
    MODIFIES_OTHERS,
    Trace,
    TracedModel,
    users_frame,
)
from torchloom.frontend.pytorch.terms import Place, Terms, with_python_sizes
from torchloom.shape_lib.rules.resize import LONGEST_AXIS

_INTERPOLATE = torch.nn.functional.interpolate.__code__
_NESTS = "but must be a tensor, a number, or a tuple, list or dict of those"
_REWORDINGS = {
    r"is mutated in the forward method": MODIFIES_OTHERS,
    r"expected compiled_fn to be": "the model modifies an input that shares memory; use a copy",
    r"Unsupported input type <class '(.*?)'>": rf"an example is of type \1, {_NESTS}",
    r"Found <class '(.*?)'> in output": rf"a result is of type \1, {_NESTS}",
    r"\.numpy\(\) is not supported": "NumPy cannot be compiled; use PyTorch's functions on tensors",
    r"higher order operator": "of PyTorch's control flow, only cond and while_loop are supported",
    r"^(\d+) not in range \[(\d+), int_oo\]": r"an example has the size \1, but its Dim has min=\2",
    r"^(\d+) not in range (\[.*\])": r"an example has the size \1, but its Dim has the range \2",
    r"You marked (\w+) as dynamic but .* constant \((\d+)\)": (
        r"dynamic_shapes has the Dim '\1', but the model works only where that is \2"
    ),
    r"You marked (.*?) as dynamic but .* constant \((\d+)\)": (
        r"dynamic_shapes makes \1 dynamic, but the model works only where that is \2; "
        "leave it out, or use Dim.AUTO"
    ),
    r"^(.*) = (\d+) is not equal to (.*) = (\d+)$": (
        r"dynamic_shapes has one Dim for \3 and \1, but in the examples they are \4 and \2"
    ),
    r"^Expected shape\[(\d+)\] = (\d+) of input Tensor to be of the form (.*), where": (
        r"an example has the size \2 along axis \1, but its Dim is \3"
    ),
    r"at dispatch key DispatchKey\.Sparse": "sparse tensors are not supported; use .to_dense()",
    r"unhashable type: non-nested SymInt": "a dynamic size cannot be a key of a dict or a set",
    r"(?s)^Constraints violated \((.*?)\)!.*Suggested fixes:(.*)": (
        r"the model does not work for all values of \1; use Dim.DYNAMIC, or write:\2"
    ),
    r"^Constraints violated \((.*?)\)!": r"the model fails for some values of \1; use Dim.AUTO",
}


def explain(error: Exception, trace: Trace) -> Diagnostic:
    if isinstance(error, RecursionError):
        return Diagnostic("the model, or its arguments or results, are nested too deeply")
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    call = next(
        (frame for frame, _ in frames if frame.f_code is TracedModel.forward.__code__), None
    )
    place = (users_frame(frames) if call else _fixing_line(str(error), trace)) or ()
    if message := _resize_error([frame for frame, _ in frames]):
        return Diagnostic(message, *place)
    reason = re.split(r"\n\n|\nFor more information", str(error).strip())[0]
    reason = _without_symbols(reason, trace)
    for pattern, wording in _REWORDINGS.items():
        if match := re.search(pattern, reason):
            return Diagnostic(match.expand(wording), *place)
    # Export sees all of the examples as one argument of `TracedModel`.
    reason = reason.replace("`inputs", "`example_inputs")
    reason = re.sub(r"`(example_inputs|dynamic_shapes)\[0\]", r"`\1", reason)
    if isinstance(error, TypeError) and not place and " positional argument" in reason:
        args = call.f_locals["args"] if call else ()
        is_shape = len(args) > 1 and all(type(x) is int for x in args)
        advice = f"; for that shape, pass torch.rand{args}" * is_shape
        return Diagnostic(f"example_inputs must hold the model's arguments, but {reason}{advice}")
    if not call and "`dynamic_shapes" in reason:
        return Diagnostic(f"{reason}; {SHAPES_ADVICE}")
    layer = _layer([frame for frame, _ in frames])
    return Diagnostic(f"cannot capture the model{layer}: {type(error).__name__}: {reason}", *place)


def _without_symbols(text: str, trace: Trace) -> str:
    """Replaces symbols in a message by the example's sizes, as eager's message would have them."""
    terms = Terms({}).of_data_symbols(trace.graph) if trace.graph else {}
    if trace.shapes:
        terms |= {str(symbol): str(n) for symbol, n in examples_of_symbols(trace.shapes).items()}
    # PyTorch writes some shapes as `3xs1xs2`.
    text = re.sub(r"(?<![a-wyzA-Z_])(zu?f|[su])\d+", lambda m: terms.get(m[0], m[0]), text)
    for n, name in enumerate(trace.names):
        text = text.replace(f"L['args'][{n}]", name)
    return with_python_sizes(text)


def _fixing_line(text: str, trace: Trace) -> Place | None:
    """Where the model fixed the dynamic size that export complains of."""
    if not (shapes := trace.shapes) or not (marked := re.search("You marked (.*?) as dyn", text)):
        return None
    fixed, guards = symbols_named(marked[1], shapes), trace.findings.guards
    return next(
        (g.place for g in guards if g.fact.is_Equality and g.fact.free_symbols & fixed), None
    )


def _resize_error(frames: list[FrameType]) -> str | None:
    """The message for a resize to an invalid size, on which export fails with an obscure error."""
    call = next((frame.f_locals for frame in frames if frame.f_code is _INTERPOLATE), {})
    for name in ("size", "scale_factor"):
        for number in pytree.tree_leaves(given := call.get(name)):
            if isinstance(number, Real) and not 0 < float(number) <= LONGEST_AXIS:
                return f"interpolate: {name} must be positive and below 2^31, but is {given}"
    return None


def _layer(frames: list[FrameType]) -> str:
    """Names the `torch.nn` layer that failed.

    In a `Sequential` or a loop, the line does not say.
    """
    selves = (frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "forward")
    layer = next((x for x in selves if isinstance(x, torch.nn.Module)), None)
    if layer is None or not type(layer).__module__.startswith("torch.nn."):
        return ""
    return f" at {type(layer).__name__}({layer.extra_repr()})"
