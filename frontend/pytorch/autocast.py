"""Makes `torch.autocast` explicit. Export omits its conversions until a graph is traced again."""

from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch.overrides import TorchFunctionMode

from torchloom.base.torch_internals import OpOverload, call_on_fakes, has_autocast_rule, pytree
from torchloom.base.torch_tensors import autocast_disabled
from torchloom.frontend.pytorch.operators import op_name_of
from torchloom.shape_lib.rules import OPS
from torchloom.shape_lib.rules.resize import RESIZES

DEVICES = ("cpu", "cuda")
_WIDENED_MODES = {
    kind.mode for name, kind in RESIZES.items() if "cuda" in OPS[name].float32_under_autocast
}


@contextmanager
def autocast_only_on(devices: Container[str]) -> Iterator[None]:
    """Disables autocast on other devices, and its weight cache, which a trace cannot see into."""
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, DEVICES):
            stack.enter_context(
                torch.autocast(device, enabled=device in devices, cache_enabled=False)
            )
        yield


def gives_recorded_dtype(callee: Any, node: fx.Node) -> bool:
    """Whether `callee`, on the arguments of `node` without autocast, gives that node's dtype."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
    if not isinstance(example := node.meta.get("val"), torch.Tensor):
        return True
    with autocast_only_on([]):
        result = call_on_fakes(callee, args, kwargs)
    return result is None or result.dtype == example.dtype


class GpuResizesInFloat32(TorchFunctionMode):
    """Converts the input of a resize to float32, as CUDA's autocast does.

    Export skips that step.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.interpolate and torch.is_autocast_enabled("cuda"):
            x, *rest = args
            is_half = x.is_cuda and x.dtype in (torch.float16, torch.bfloat16)
            if is_half and kwargs.get("mode", "nearest") in _WIDENED_MODES:
                args = (x.float(), *rest)
        return func(*args, **kwargs)


def uses_autocast(module: fx.GraphModule) -> bool:
    regions = (
        node for node in all_calls(module) if op_name_of(node.target) == "wrap_with_autocast"
    )
    return any(map(torch.is_autocast_enabled, DEVICES)) or any(regions)


def spell_out_inner_conversions(module: fx.GraphModule) -> None:
    """Inserts the conversions that autocast makes within an op like `pad`, which a trace misses."""
    for node in filter(_converts_inside, all_calls(module)):
        dtype = node.meta["val"].dtype
        for source in node.all_input_nodes:
            if isinstance(x := source.meta["val"], torch.Tensor) and x.is_floating_point():
                with node.graph.inserting_before(node):
                    converted = node.graph.call_function(torch.ops.aten.to.dtype, (source, dtype))
                converted.meta = node.meta | {"val": x.to(dtype)}
                node.replace_input_with(source, converted)
        node.graph.owning_module.recompile()  # type: ignore[union-attr]


def shield_settled_ops(module: fx.GraphModule) -> None:
    """Keeps autocast from the parts of an op, such as the float32 products within attention.

    A trace below autograd has those parts. Eager's autocast has converted for the whole op only.
    """
    for node in filter(_has_rule, all_calls(module)):
        if len({x.dtype for x in _floats_of(node)}) == 1:
            op: Any = node.target
            node.target, node.args = _without_autocast, (op, *node.args)
    for part in graph_modules(module):
        part.recompile()


def graph_modules(module: fx.GraphModule) -> list[fx.GraphModule]:
    """`module`, and those for its blocks, branches and loops."""
    return [part for part in module.modules() if isinstance(part, fx.GraphModule)]


def all_calls(module: fx.GraphModule) -> list[fx.Node]:
    graphs = (part.graph for part in graph_modules(module))
    return [node for graph in graphs for node in graph.nodes if node.op == "call_function"]


def _converts_inside(node: fx.Node) -> bool:
    op: Any = node.target
    if not isinstance(op, OpOverload) or _has_rule(node):
        return False
    # The CPU's rule shows that the op needs one dtype, as a convolution with "same" padding does.
    is_mixed = has_autocast_rule(op, False) and len({x.dtype for x in _floats_of(node)}) > 1
    is_single = isinstance(y := node.meta.get("val"), torch.Tensor) and y.is_floating_point()
    return (is_mixed and is_single) or not gives_recorded_dtype(op, node)


def _has_rule(node: fx.Node) -> bool:
    on_gpu = any(x.is_cuda for x in _floats_of(node))
    return isinstance(node.target, OpOverload) and has_autocast_rule(node.target, on_gpu)


def _floats_of(node: fx.Node) -> list[torch.Tensor]:
    """Among its arguments and its results."""
    examples = pytree.tree_leaves([x.meta.get("val") for x in (*node.all_input_nodes, node)])
    return [x for x in examples if isinstance(x, torch.Tensor) and x.is_floating_point()]


def _without_autocast(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    with autocast_disabled():
        return op(*args, **kwargs)
