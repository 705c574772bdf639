"""Every use of PyTorch's private or experimental API, each with the reason for it.

To support another release of PyTorch, start here. Any layer may import this module.
"""

# The version is checked first, so that its warning comes before an import that fails.
# ruff: noqa: E402

import linecache
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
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
from torch._export.utils import _get_shape_env_from_gm
from torch._guards import detect_fake_mode
from torch._ops import OpOverload, OpOverloadPacket
from torch._prims_common import are_strides_like_channels_last_or_false
from torch._subclasses.fake_tensor import is_fake
from torch.export import ExportedProgram
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    ShapeEnv,
    statically_known_true,
)
from torch.fx.graph import magic_methods
from torch.fx.graph_module import _loader
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

__all__ = [
    "GuardOnDataDependentSymNode",  # tells a branch on data from a failure of the model
    "OpOverload",  # the type of a graph's ops
    "OpOverloadPacket",  # the type of `torch.ops.aten.add`
    "ShapeEnv",  # holds what a trace knows and assumes of sizes
    "StorageWeakRef",  # tells which fake tensors share memory
    "are_strides_like_channels_last_or_false",  # eager's `suggest_memory_format`, for numbers
    "is_fake",  # tells a traced tensor from one that the model refers to
    "magic_methods",  # how a graph's operators are written in Python
    "pytree",  # export describes its arguments and results in these terms
    "statically_known_true",  # asks about sizes without adding a guard
]

# Ops

sym_sqrt = torch._sym_sqrt  # type: ignore[attr-defined]  # what a graph calls for `math.sqrt`


def schema_of(callee: Any) -> Any:
    """An op's parameters, their defaults, and which it writes to. None for a Python function."""
    return getattr(callee, "_schema", None)


def has_autocast_rule(op: OpOverload[Any, Any]) -> bool:
    """Only the dispatcher knows which ops the CPU's autocast converts the arguments of."""
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.AutocastCPU)


def compiled_forward(module: torch.jit.ScriptModule) -> Any:
    """Export mistakes a scripted module for its Python class, but takes its method."""
    return module._c._get_method("forward")


def is_held_by_torch(x: torch.Tensor) -> bool:
    """Whether more than Python refers to it, as a TorchScript module does to its buffers."""
    return bool(x._use_count() > 1)  # type: ignore[attr-defined]


def raw_stream_getter() -> Any:
    """`torch.cuda.current_stream` takes longer than a launch. This is what Triton calls."""
    return torch._C._cuda_getCurrentRawStream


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


def call_on_fakes(callee: Any, args: Any, kwargs: Any) -> Any:
    """An op's result for the examples of a graph; None if there are none among its arguments."""
    if (fake_mode := detect_fake_mode(args)) is None:
        return None
    # PyTorch's C++ kernels would fix dynamic sizes; its Python ones are what export traced.
    with fake_mode, enable_python_dispatcher():
        return callee(*args, **kwargs)


# Symbolic numbers


def expression_of(number: Any) -> Any:
    """A `SymInt`, `SymFloat` or `SymBool` as a SymPy tree, which no public function gives."""
    return number.node.expr


def example_values(number: Any) -> dict[Any, Any]:
    """What each symbol of its trace is for the example inputs. Asking with `int` would fix it."""
    return dict(number.node.shape_env.backed_var_to_val)


def depends_on_data(number: Any) -> bool:
    return not number.node.has_hint()


def as_subclass_of_sym_int(cls: type, number: torch.SymInt) -> Any:
    """The same traced number, as an instance of `cls`."""
    return cls(number.node)


def sizes_may_be_0_or_1() -> Any:
    """Otherwise export takes a dynamic size to be at least 2, and `size == 1` leaves no guard."""
    return shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


# Exported programs


def shapes_of(program: ExportedProgram) -> Any:
    """Its `ShapeEnv`, if it has dynamic sizes. That of a loaded file has no guards."""
    return _get_shape_env_from_gm(program.graph_module)


def guards_as_text(program: ExportedProgram) -> list[str]:
    """Python expressions: all that a `.pt2` file keeps of the branches that were taken."""
    return list(program._guards_code)


def set_guards_as_text(program: ExportedProgram, guards: list[str]) -> None:
    """A retrace runs them, but cannot when they name the elements of `*args`."""
    program._guards_code = guards


def without_effect_tokens(program: ExportedProgram) -> ExportedProgram:
    """Decomposing wraps each op that has an effect in another, which hides its name."""
    return _remove_effect_tokens(program)


# What torch would keep for ever of each export


def untrack_examples(program: ExportedProgram) -> None:
    """Only export reads them. They refer back through C++, a cycle that no collector sees."""
    if shapes := shapes_of(program):
        shapes.tracked_fakes = []


@contextmanager
def leaving_nothing_behind() -> Iterator[None]:
    # These memos are global, and hold each `ShapeEnv` that they have seen.
    for method in vars(ShapeEnv).values():
        if hasattr(method, "cache_clear"):
            method.cache_clear()
    sources = _loader.eval_cache  # for tracebacks through graphs, which the user never runs
    earlier = len(sources)
    try:
        yield
    finally:
        for name in list(islice(sources, earlier, None)):
            del sources[name]
            linecache.cache.pop(name, None)


# The back end for `torch.compile`. Its imports are slow, so each waits until it is needed.


def aot_autograd(
    module: torch.nn.Module, examples: Any, compile_forward: Any, compile_backward: Any
) -> Any:
    """Removes writes and aliases from a graph, and splits it into a forward and a backward one.

    `compile_forward` gets the graph, its fake inputs, AOTAutograd's facts about its inputs and
    outputs, and whether it has gradients. Random ops are kept even if their results are unused.
    """
    from torch._functorch import config
    from torch._functorch.aot_autograd import aot_module_simplified
    from torch._guards import TracingContext
    from torch._inductor import config as inductor_config

    def boxed(function: Any) -> Any:
        def run(inputs: list[Any]) -> Any:
            return function(*inputs)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def forward(has_gradients: bool, graph: fx.GraphModule, fakes: Any) -> Any:
        facts: Any = TracingContext.get().fw_metadata
        facts.bw_donated_idxs = []  # With any, a graph could not be retained.
        return boxed(compile_forward(graph, fakes, facts, has_gradients))

    with (
        config.patch(donated_buffer=False, backward_pass_autocast="off"),
        inductor_config.patch(fallback_random=True),
    ):
        return aot_module_simplified(
            module,  # type: ignore[arg-type]
            examples,
            fw_compiler=partial(forward, True),
            inference_compiler=partial(forward, False),
            bw_compiler=lambda graph, _: boxed(compile_backward(graph)),
            keep_inference_input_mutations=True,
        )


def asks_dynamo_to_restart(error: Exception) -> bool:
    """This is how AOTAutograd has a float fixed that it cannot make a tensor of."""
    from torch._dynamo.exc import RestartAnalysis

    return isinstance(error, RestartAnalysis)


def run_in_trace(graph: fx.GraphModule, inputs: Any) -> Any:
    """Runs a traced graph in another trace, keeping its lines and its sizes that depend on data."""
    from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts
    from torch.fx.traceback import preserve_node_meta

    fake_mode: Any = detect_fake_mode()
    fake_mode.epoch += 1
    with preserve_node_meta():
        return PropagateUnbackedSymInts(graph).run(*inputs)


def decompose(graph: fx.GraphModule, fakes: Any, table: dict[Any, Any]) -> fx.GraphModule:
    """AOTAutograd would apply a table to the backward pass too, and so slow it in eager."""
    from torch.fx.experimental.proxy_tensor import make_fx

    fake_mode: Any = detect_fake_mode()
    with fake_mode, torch.no_grad(), torch._C._DisableAutocast(), enable_python_dispatcher():
        return make_fx(lambda *inputs: run_in_trace(graph, inputs), table)(*fakes)


@contextmanager
def python_kernels(kernels: dict[tuple[Any, str], Any]) -> Iterator[None]:
    """Sets what a trace runs in place of an op, by dispatch key. None removes PyTorch's own.

    These kernels apply whatever table of decompositions the trace is given.
    """
    saved = {op: dict(op.py_kernels) for op, _ in kernels}
    try:
        for (op, name), kernel in kernels.items():
            op.py_kernels.pop(key := getattr(torch._C.DispatchKey, name), None)
            op.py_kernels.update({key: kernel} if kernel else {})
            op._dispatch_cache.clear()
        yield
    finally:
        for op, originals in saved.items():
            op.py_kernels.clear()
            op.py_kernels.update(originals)
            op._dispatch_cache.clear()


def without_dispatch_modes() -> Any:
    """AOTAutograd watches a graph's first call through one, under which export fails."""
    return _disable_current_modes()


def is_module_state(x: Any) -> bool:
    """Dynamo passes buffers as arguments, and marks them."""
    return isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type")


def base_of(x: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd takes a view to be of."""
    return x if x._base is None else x._base


def version_of(x: torch.Tensor) -> int:
    """Counts the writes to it, for autograd to notice them."""
    return 0 if x.is_inference() else x._version


def backward_retains_graph() -> bool:
    """Whether the backward pass in progress may be followed by another."""
    return torch._C._autograd._get_current_graph_task_keep_graph()
