"""PyTorch's private API for the `torch.compile` back end.

Its imports are slow, so each waits until it is needed.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import (
    _collect_all_valid_cia_ops_for_aten_namespace,
)
from torch._guards import detect_fake_mode
from torch.utils._python_dispatch import _disable_current_modes


def aot_autograd(
    module: torch.nn.Module,
    examples: Any,
    prepare_joint: Any,
    compile_forward: Any,
    compile_backward: Any,
) -> Any:
    """Removes writes and aliases from a graph, and splits it into a forward and a backward one.

    `prepare_joint` may change the joint graph, and is told how many outputs are the forward pass's.
    Whatever its backward nodes then read of the forward ones is saved.
    `compile_forward` gets the graph, its fake inputs, AOTAutograd's facts about its inputs and
    outputs, and whether it has gradients. Random ops are kept even if their results are unused.
    A compiled graph takes a list of inputs, and empties it to free them.
    """
    from torch._functorch import config
    from torch._functorch.aot_autograd import aot_module_simplified
    from torch._functorch.partitioners import default_partition
    from torch._guards import TracingContext
    from torch._inductor import config as inductor_config

    def boxed(function: Any) -> Any:
        def run(inputs: list[Any]) -> Any:
            return function(inputs)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def partition(joint: fx.GraphModule, inputs: Any, **options: Any) -> Any:
        prepare_joint(joint.graph, options["num_fwd_outputs"])
        joint.recompile()
        return default_partition(joint, inputs, **options)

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
            bw_compiler=lambda graph, fakes: boxed(compile_backward(graph, fakes)),
            partition_fn=partition,
            keep_inference_input_mutations=True,
        )


class _Anything:
    __hash__ = None  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return True


def take_gradients_as_they_lie(facts: Any) -> None:
    """AOTAutograd would copy each incoming gradient whose strides differ from the traced ones."""
    from torch._functorch._aot_autograd.schemas import MemoryFormatMeta, PlainTensorMeta

    anything: Any = _Anything()
    for gradient in facts.subclass_tangent_meta:
        if isinstance(gradient, PlainTensorMeta):
            gradient.memory_format = MemoryFormatMeta(size=anything, stride=anything)


def is_forward(node: fx.Node) -> bool:
    """Whether a node of a joint graph belongs to the forward pass."""
    if node.op == "placeholder":
        return "tangents" not in str(node.target)
    return node.meta.get("partitioner_tag") in ("is_forward", "must_be_in_forward")


def is_checkpointed(node: fx.Node) -> bool:
    """Whether the user has said if a node is to be saved, as with `torch.utils.checkpoint`."""
    return "recompute" in node.meta


def checkpoint_like(node: fx.Node, other: fx.Node) -> None:
    node.meta |= {key: other.meta[key] for key in other.meta.keys() & {"recompute", "ac_graph_id"}}


def repeats_a_draw(node: fx.Node) -> bool:
    """Whether it is a random op in a checkpoint, which draws the same in both passes."""
    return getattr(node.target, "__name__", "") in ("run_and_save_rng_state", "run_with_rng_state")


def add_call(like: fx.Node, target: Any, args: Any, kwargs: Any) -> fx.Node:
    """Inserts a node with its fake result. It has the pass and the source line of `like`."""
    node = like.graph.call_function(target, args, kwargs)
    node.meta = {
        key: like.meta[key] for key in ("partitioner_tag", "stack_trace") & like.meta.keys()
    }
    args, kwargs = fx.map_arg((args, kwargs), lambda x: x.meta["val"])
    fake_mode: Any = detect_fake_mode()
    with fake_mode, torch.no_grad(), torch._C._DisableAutocast(), enable_python_dispatcher():
        node.meta["val"] = target(*args, **kwargs)
    return node


def copy_for_backward(node: fx.Node, operand_for: Any) -> fx.Node:
    copy = node.graph.node_copy(node, operand_for)
    copy.meta["partitioner_tag"] = "is_backward"
    return copy


def openmp_team_starter() -> int | None:
    """The address of `GOMP_parallel` in the OpenMP that PyTorch's kernels run on, if any."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return ctypes.cast(function, ctypes.c_void_p).value if function else None


def asks_dynamo_to_restart(error: Exception) -> bool:
    """Whether the error asks Dynamo to trace again, with a float argument made constant."""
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
    """AOTAutograd could apply a table too, but would not keep the graph as it was before."""
    from torch.fx.experimental.proxy_tensor import make_fx

    fake_mode: Any = detect_fake_mode()
    with fake_mode, torch.no_grad(), torch._C._DisableAutocast(), enable_python_dispatcher():
        return make_fx(lambda *inputs: run_in_trace(graph, inputs), table)(*fakes)


@contextmanager
def python_kernels(kernels: dict[tuple[Any, str], Any]) -> Iterator[None]:
    """Sets what a trace runs in place of an op, by dispatch key. None removes PyTorch's own.

    These kernels apply whatever table of decompositions the trace is given.
    """
    # Torch lists the composite ops once for all, and must see its own kernels then.
    _collect_all_valid_cia_ops_for_aten_namespace()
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


def without_autocast() -> Any:
    """For all devices at once, and far cheaper than `torch.autocast`."""
    return torch._C._DisableAutocast()


def without_dispatch_modes() -> Any:
    """AOTAutograd watches a graph's first call through one, under which export fails."""
    return _disable_current_modes()


def is_module_state(x: Any) -> bool:
    """Dynamo passes buffers as arguments, and marks them."""
    return isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type")


def version_of(x: torch.Tensor) -> int:
    """Counts the writes to it, for autograd to notice them."""
    return 0 if x.is_inference() else x._version


def backward_retains_graph() -> bool:
    """Whether the backward pass in progress may be followed by another."""
    return torch._C._autograd._get_current_graph_task_keep_graph()
