"""PyTorch's private or experimental API, each use with the reason for it.

To support another release of PyTorch, start here, and then see the other `torch_` modules.
Any layer may import this module.
"""

# The version is checked first, so that its warning comes before an import that fails.
# ruff: noqa: E402

import os
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch

OLDEST, NEWEST = (2, 11), (2, 16)

if not OLDEST <= tuple(map(int, torch.__version__.split(".")[:2])) <= NEWEST:
    warnings.warn(
        "torchloom is tested with PyTorch {}.{} to {}.{}, ".format(*OLDEST, *NEWEST)
        + f"but this is {torch.__version__}; compare its results with eager's by torchloom.check",
        stacklevel=2,
    )

from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config as dynamo_config
from torch._dynamo.convert_frame import compile_lock
from torch._export import non_strict_utils
from torch._guards import detect_fake_mode
from torch._ops import OpOverload, OpOverloadPacket
from torch._prims_common import are_strides_like_channels_last_or_false
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    UnsupportedOperatorException,
    is_fake,
)
from torch.fx._symbolic_trace import _Patcher
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    ShapeEnv,
    statically_known_true,
)
from torch.fx.graph import magic_methods
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

__all__ = [
    "FakeTensor",  # the class of traced tensors, whose methods can be watched
    "GuardOnDataDependentSymNode",  # tells a branch on data from a failure of the model
    "OpOverload",  # the type of a graph's ops
    "OpOverloadPacket",  # the type of `torch.ops.aten.add`
    "ShapeEnv",  # holds what a trace knows and assumes of sizes
    "StorageWeakRef",  # tells which fake tensors share memory
    "are_strides_like_channels_last_or_false",  # eager's `suggest_memory_format`, for numbers
    "compile_lock",  # Tracing changes global state. Dynamo holds this lock while it does.
    "is_fake",  # tells a traced tensor from one that the model refers to
    "magic_methods",  # how a graph's operators are written in Python
    "pytree",  # export describes its arguments and results in these terms
    "statically_known_true",  # asks about sizes without adding a guard
]

# What a call raises if there is no fake kernel to tell the sizes of its results.
UNTRACEABLE = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)

# A child would inherit the lock, and that state, from a thread that it does not have.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compile_lock.acquire,
        after_in_parent=compile_lock.release,
        after_in_child=compile_lock.release,
    )


def _by_thread(own: Callable[..., Any], others: Callable[..., Any]) -> Callable[..., Any]:
    thread = threading.get_ident()
    return lambda *args, **kwargs: (own if threading.get_ident() == thread else others)(
        *args, **kwargs
    )


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """For all threads. The owner need not have such an attribute."""
    original, is_own = getattr(owner, name, None), name in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original) if is_own else delattr(owner, name)


@contextmanager
def patched(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """For this thread alone. `replacement` gets the original function, and a call's arguments."""
    original, is_active = getattr(owner, name), True

    def own(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    try:
        with replaced(owner, name, _by_thread(own, original)):
            yield
    finally:
        is_active = False  # A module that was imported meanwhile may have kept it.


@contextmanager
def sparing_other_threads(model: Any) -> Iterator[None]:
    """Hides export's patches (`min`, `max`, module calls, fake weights) from other threads."""
    state = {
        (id(module), name): x
        for module in (model.modules() if isinstance(model, torch.nn.Module) else ())
        for name, x in [*module._parameters.items(), *module._buffers.items()]
    }
    attribute, extreme = torch.nn.Module.__getattr__, non_strict_utils._tensor_min_max

    def real_attribute(module: Any, name: str) -> Any:
        x = attribute(module, name)
        return state.get((id(module), name), x) if is_fake(x) else x

    def real_extreme(*args: Any, real_callable: Any, tensor_callable: Any, **kwargs: Any) -> Any:
        return real_callable(*args, **kwargs)

    def patch_method(
        original: Any, patcher: Any, cls: type, name: str, new: Any, **kwargs: Any
    ) -> Any:
        return original(patcher, cls, name, _by_thread(new, getattr(cls, name)), **kwargs)

    with (
        replaced(torch.nn.Module, "__getattr__", _by_thread(attribute, real_attribute)),
        replaced(non_strict_utils, "_tensor_min_max", _by_thread(extreme, real_extreme)),
        patched(_Patcher, "patch_method", patch_method),
    ):
        yield


# Ops

sym_sqrt = torch._sym_sqrt  # type: ignore[attr-defined]  # what a graph calls for `math.sqrt`
native_layers = torch._C._nn  # where `interpolate` finds each resize
python_assertion = torch._assert  # what libraries write for `assert`, so that FX can trace it
insist_on = torch._check  # tells the trace a fact about sizes, which the program then checks
metadata_assertion = torch.ops.aten._assert_tensor_metadata.default  # is never dropped as unused
assert_on_data = torch._assert_async  # a graph keeps it, where an `assert` would be a branch


def schema_of(callee: Any) -> Any:
    """An op's parameters, their defaults, and which it writes to. None for a Python function."""
    return getattr(callee, "_schema", None)


def has_autocast_rule(op: OpOverload[Any, Any], on_gpu: bool) -> bool:
    """Only the dispatcher knows which ops a device's autocast converts the arguments of."""
    keys = torch._C.DispatchKey
    return op.has_kernel_for_dispatch_key(keys.AutocastCUDA if on_gpu else keys.AutocastCPU)


def compiled_forward(module: torch.jit.ScriptModule) -> Any:
    """Export mistakes a scripted module for its Python class, but takes its method."""
    return module._c._get_method("forward")


def is_held_by_torch(x: torch.Tensor) -> bool:
    """Whether more than Python refers to it, as a TorchScript module does to its buffers."""
    return bool(x._use_count() > 1)  # type: ignore[attr-defined]


def base_of(x: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd takes a view to be of."""
    return x if x._base is None else x._base


def python_behind(model: Any) -> Any:
    """The function that a trace runs in place of a TorchScript function, if the model is one."""
    is_scripted = isinstance(model, torch.jit.ScriptFunction)
    return getattr(model, "_torchdynamo_inline", None) if is_scripted else None


# Traces


def current_tracer() -> Any:
    """What is recording a graph. None while a recorded op computes its fake result."""
    return getattr(get_proxy_mode(), "tracer", None)


def current_shapes() -> Any:
    """The `ShapeEnv` of the trace in progress, for the user's names of its symbols."""
    return getattr(detect_fake_mode(), "shape_env", None)


def node_of(x: torch.Tensor, tracer: Any) -> fx.Node | None:
    """The node that gives a fake tensor, from which its real value may be computed."""
    slot = get_proxy_slot(x, tracer, None)
    return None if slot is None else slot.proxy.node


@contextmanager
def outside_of_the_trace() -> Iterator[None]:
    """Ops on real tensors run in eager, and are not recorded."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def running_ops(frames: Iterable[FrameType] | None = None) -> list[Any]:
    """The ops whose kernels are on the stack, or among the `frames`, in that order."""
    frames = (x for x, _ in traceback.walk_stack(None)) if frames is None else frames
    return [x.f_locals["self"] for x in frames if x.f_code is OpOverload.__call__.__code__]


def subclasses_override_functions() -> bool:
    """False while a subclass's `__torch_function__` calls the function that it overrides."""
    return torch._C._is_torch_function_enabled()


def call_on_fakes(callee: Any, args: Any, kwargs: Any) -> Any:
    """An op's result for the examples of a graph; None if there are none among its arguments."""
    if (fake_mode := detect_fake_mode(args)) is None:
        return None
    # PyTorch's C++ kernels would fix dynamic sizes; its Python ones are what export traced.
    with fake_mode, enable_python_dispatcher(), ExitStack() as stack:
        if shapes := fake_mode.shape_env:  # The next trace would look for a size made from data.
            stack.enter_context(shapes.ignore_fresh_unbacked_symbols())
        return callee(*args, **kwargs)


def without_fake_cache() -> Any:
    """For dynamic sizes, storing an op's fake result can take longer than computing it."""
    return dynamo_config.patch(fake_tensor_cache_enabled=False)


def without_recorded_formats() -> Any:
    """A tracer notes the memory format of each result. That is slow, and we go by the strides."""

    def extract(original: Any, x: torch.Tensor, *_: Any, **__: Any) -> Any:
        return original(x, include_contiguity=False)

    return patched(proxy_tensor, "_extract_tensor_metadata", extract)


def ask_about_layout(x: torch.Tensor) -> None:
    """As a tracer does for each result that it records."""
    _extract_tensor_metadata(x)
