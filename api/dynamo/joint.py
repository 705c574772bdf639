"""Rewrites the joint graph of a forward and a backward pass, so that less must be saved."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import fx

from torchloom.base import torch_dynamo
from torchloom.base.torch_internals import statically_known_true
from torchloom.dynamo.borders import is_dense
from torchloom.dynamo.nodes import is_tensor, origin_of
from torchloom.dynamo.products import (
    images_to_interleave,
    is_faster_in_pytorch,
    is_our_kind_of_convolution,
    output_mask,
)
from torchloom.frontend.pytorch.capture.symbolic_pools import TWINS
from torchloom.frontend.pytorch.foreign_ops import OPS
from torchloom.frontend.pytorch.layouts import memory_order
from torchloom.frontend.pytorch.operators import function_name_of, functions_where, op_name_of

_ATEN = torch.ops.aten
_MAX_POOLS = ("max_pool2d_with_indices", "max_pool3d_with_indices")


def rewrite(graph: fx.Graph) -> None:
    for node in [x for x in graph.nodes if OPS[op_name_of(x.target)].gives_statistics]:
        with graph.inserting_before(node.next):
            _widen_norm(node, _Builder(node))
    graph.eliminate_dead_code()
    for rewrites in _SPLITS, _MASKS, _SAVINGS:
        for node in list(graph.nodes):
            name = function_name_of(node.target) if node.op == "call_function" else ""
            if name in rewrites and node.users and not torch_dynamo.is_checkpointed(node):
                with graph.inserting_before(node.next):
                    rewrites[name](node, _Builder(node))
        # Unused draws stay, as they advance the generator.
        graph.eliminate_dead_code()


class _Builder:
    """Adds calls with their fake results, to the same pass and line as a given node."""

    def __init__(self, like: fx.Node) -> None:
        self.like = like

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        node = torch_dynamo.add_call(self.like, target, args, kwargs)
        torch_dynamo.checkpoint_like(node, self.like)
        return node

    def sizes(self, x: fx.Node) -> list[Any]:
        return [
            size if isinstance(size, int) else self(_ATEN.sym_size.int, x, axis)
            for axis, size in enumerate(x.meta["val"].shape)
        ]

    def cast(self, x: fx.Node, dtype: torch.dtype) -> Any:
        return x if x.meta["val"].dtype is dtype else self(_ATEN._to_copy.default, x, dtype=dtype)

    def empty(self, x: fx.Node, is_interleaved: bool = False) -> Any:
        """A stand-in for `x`, for an op that reads none of its elements."""
        example = x.meta["val"]
        options = {"dtype": example.dtype, "device": example.device}
        if example.dim() in (4, 5) and (is_interleaved or memory_order(example)[-1] == 1):
            formats = {4: torch.channels_last, 5: torch.channels_last_3d}
            options["memory_format"] = formats[example.dim()]
        return self(_ATEN.empty.memory_format, self.sizes(x), **options)


def _results(node: fx.Node, position: int) -> Iterator[fx.Node]:
    return (x for x in list(node.users) if x.target is operator.getitem and x.args[1] == position)


def _replace(node: fx.Node, position: int, new: fx.Node) -> None:
    for old in _results(node, position):
        old.replace_all_uses_with(new)


def _result(node: fx.Node, position: int, build: _Builder) -> Any:
    """The one node that picks this result from now on. Two would each be saved."""
    _replace(node, position, new := build(operator.getitem, node, position))
    return new


def _draw_mask(sizes: Any, order: Any, probability: float) -> torch.Tensor:
    return _empty_mask(sizes, order, probability).bernoulli_(probability)


def _empty_mask(sizes: Any, order: Any, _probability: float) -> torch.Tensor:
    return torch.empty_permuted(sizes, order, dtype=torch.bool, device="cpu")


# Which element gets which draw can depend on the layout, and aten's functional op takes none.
TWINS.define(
    "draw_mask(SymInt[] sizes, int[] order, float probability) -> Tensor",
    tags=[torch.Tag.nondeterministic_seeded],
)
TWINS.impl("draw_mask", _draw_mask, "CompositeExplicitAutograd")
torch.library.register_fake("torchloom::draw_mask", _empty_mask, lib=TWINS)


def _dropout(node: Any, build: _Builder) -> None:
    """Draws the mask without reading the input, so that the ops on both sides can fuse."""
    x, p, is_training = node.args
    example = x.meta["val"]
    is_plain = example.is_cpu and example.is_floating_point() and is_dense(x)
    if is_plain and is_training and isinstance(p, float) and 0 < p < 1:
        draw = torch.ops.torchloom.draw_mask.default
        mask = build(draw, build.sizes(x), list(memory_order(example)), 1 - p)
        factors = build(_ATEN.div.Tensor, build.cast(mask, example.dtype), 1 - p)
        _replace(node, 0, build(_ATEN.mul.Tensor, x, factors))
        _replace(node, 1, mask)
        for unused in [*node.users, node]:
            node.graph.erase_node(unused)


def _widen_norm(node: Any, build: _Builder) -> None:
    """Does in float32 what eager does, for a 16-bit input with float32 parameters.

    The trace has 16-bit statistics there, unlike eager. On a GPU it is right, but may have float32
    statistics for 16-bit parameters, unlike our op.
    """
    tensors = [x for x in node.all_input_nodes if is_tensor(x)]
    dtypes, is_cpu = {x.meta["val"].dtype for x in tensors}, tensors[0].meta["val"].is_cpu
    has_wider_result = any(y is not None and y.dtype not in dtypes for y in node.meta["val"])
    if len(dtypes) > 1 if is_cpu else has_wider_result:
        wide = {x: build.cast(x, torch.float32) for x in tensors}
        results = build(node.target, *fx.map_arg(node.args, lambda x: wide.get(x, x)))
        for old in list(node.users):
            if (example := old.meta.get("val")) is not None:
                new = build(operator.getitem, results, position := old.args[1])
                old.replace_all_uses_with(
                    new if position and is_cpu else build.cast(new, example.dtype)
                )


def _norm(normalized: Callable[..., fx.Node | None], node: Any, build: _Builder) -> None:
    """Normalizes with elementwise ops, which the backward pass can repeat without the sums."""
    y, mean, *_ = node.meta["val"]
    if not y.is_cpu or mean.dtype.itemsize < 4:
        return
    statistics = (_result(node, n, build) for n in (1, 2))
    if new := normalized(build, build.cast(node.args[0], mean.dtype), *statistics, *node.args[1:]):
        new = build.cast(new, y.dtype)
        if memory_order(new.meta["val"]) != memory_order(y):
            new = build(_ATEN.clone.default, new, memory_format=torch.contiguous_format)
        if memory_order(new.meta["val"]) == memory_order(y):
            _replace(node, 0, new)


def _by_channel(build: _Builder, x: Any, mean: Any, scale: Any, weight: Any, bias: Any) -> Any:
    """The statistics have the shape [C] or [N, C]."""
    scale = scale if weight is None else build(_ATEN.mul.Tensor, scale, weight)
    shift = build(_ATEN.mul.Tensor, mean, scale)
    shift = (
        build(_ATEN.neg.default, shift) if bias is None else build(_ATEN.sub.Tensor, bias, shift)
    )
    shape = [*build.sizes(scale), *[1] * (x.meta["val"].dim() - 2)]
    scale, shift = (build(_ATEN.view.default, vector, shape) for vector in (scale, shift))
    return build(_ATEN.add.Tensor, build(_ATEN.mul.Tensor, x, scale), shift)


def _batch_norm(build: _Builder, x: Any, mean: Any, reciprocal: Any, *args: Any) -> Any:
    weight, bias, *_, is_training, _momentum, _epsilon = args
    return _by_channel(build, x, mean, reciprocal, weight, bias) if is_training is True else None


def _group_norm(build: _Builder, x: Any, mean: Any, reciprocal: Any, *args: Any) -> Any:
    weight, bias, batch, channels, _plane, groups, _epsilon = args
    if not isinstance(channels, int):
        return None

    def by_channel(statistic: fx.Node) -> Any:
        column = build(_ATEN.unsqueeze.default, statistic, 2)
        repeated = build(_ATEN.expand.default, column, [batch, groups, channels // groups])
        dense = build(_ATEN.clone.default, repeated, memory_format=torch.contiguous_format)
        return build(_ATEN.view.default, dense, [batch, channels])

    return _by_channel(build, x, by_channel(mean), by_channel(reciprocal), weight, bias)


def _layer_norm(build: _Builder, x: Any, mean: Any, reciprocal: Any, *args: Any) -> Any:
    _shape, weight, bias, _epsilon = args
    y = build(_ATEN.mul.Tensor, build(_ATEN.sub.Tensor, x, mean), reciprocal)
    y = y if weight is None else build(_ATEN.mul.Tensor, y, weight)
    return y if bias is None else build(_ATEN.add.Tensor, y, bias)


def _batch_norm_backward(node: Any, build: _Builder) -> None:
    """It reads either the running statistics or the batch's, so the others need not be saved."""
    running, of_batch, is_training = (3, 4), (5, 6), node.args[7]
    unread = running if is_training else of_batch
    for position in unread if node.args[0].meta["val"].is_cpu else ():
        node.update_arg(position, None)


def _convolution_backward(node: Any, build: _Builder) -> None:
    """Takes the input's gradient from us, where only the weight's must come from PyTorch."""
    for_input, for_weight, for_bias = output_mask(node)
    if for_input and for_weight and is_our_kind_of_convolution(node):
        own = build(node.target, *node.args[:-1], [True, False, False])
        _replace(node, 0, build(operator.getitem, own, 0))
        node.update_arg(len(node.args) - 1, [False, True, for_bias])


def _forget_input(node: Any, build: _Builder) -> None:
    """For a backward op whose second argument only gives the result's shape and layout."""
    with node.graph.inserting_before(node):
        node.update_arg(1, build.empty(node.args[1], bool(images_to_interleave(node))))


def _forget_input_of_convolution(node: Any, build: _Builder) -> None:
    # PyTorch may choose another kernel for another layout, which a GPU's results could show.
    is_safe = node.args[1].meta["val"].is_cpu or not is_faster_in_pytorch(node)
    if not output_mask(node)[1] and is_safe:
        _forget_input(node, build)


def _forget_strides(node: Any, build: _Builder) -> None:
    """Autograd makes a dense tensor so, for the gradient of a write through a view."""
    example = node.meta["val"]
    options = {"dtype": example.dtype, "device": example.device}
    if is_dense(node):
        sizes, order = node.args[1], list(memory_order(example))
        node.replace_all_uses_with(build(_ATEN.empty_permuted.default, sizes, order, **options))


def _narrow_indices(node: Any, build: _Builder) -> None:
    """A max pool's indices point into one plane, so they can be saved in fewer bytes."""
    plane = node.args[0].meta["val"].shape[-OPS[op_name_of(node.target)].pooled_axes :]
    if not all(isinstance(size, int) for size in plane) or plane.numel() > 2**31:
        return
    dtype = torch.int16 if plane.numel() <= 2**15 else torch.int32
    for indices in _results(node, 1):
        with node.graph.inserting_before(indices.next):
            narrow = build.cast(indices, dtype)
            indices.replace_all_uses_with(
                build.cast(narrow, torch.int64), lambda user: not torch_dynamo.is_forward(user)
            )


def _log_softmax(node: Any, build: _Builder) -> None:
    """Keeps the sums apart, so that the backward pass can repeat the rest from them."""
    x, axis = node.args[:2]
    example, dtype = x.meta["val"], node.meta["val"].dtype
    if not example.is_cpu or not example.dim() or not statically_known_true(example.size(axis) > 0):
        return
    wide = build.cast(x, torch.promote_types(dtype, torch.float32))
    shifted = build(_ATEN.sub.Tensor, wide, build(_ATEN.amax.default, wide, [axis], True))
    total = build(_ATEN.sum.dim_IntList, build(_ATEN.exp.default, shifted), [axis], True)
    y = build.cast(build(_ATEN.sub.Tensor, shifted, build(_ATEN.log.default, total)), dtype)
    if memory_order(y.meta["val"]) != memory_order(node.meta["val"]):
        y = build(_ATEN.clone.default, y, memory_format=torch.contiguous_format)
    node.replace_all_uses_with(y)


def _threshold_backward(node: Any, build: _Builder) -> None:
    """Compares in the forward pass, so that a mask may be saved in place of the activation."""
    gradient, activation, threshold = node.args
    while activation.target is _ATEN.detach.default:
        activation = activation.args[0]
    # A comparison would round another threshold to the activation's dtype.
    if threshold != 0 or activation.op == "placeholder" or not _is_plainly_forward(activation):
        return
    if len(gradient.users) == 1 and (pooled := _pooled_for(gradient, activation)):
        # Only a window's greatest element gets a gradient, and the pool's result is that element.
        with node.graph.inserting_before(gradient):
            masked = _masked(gradient.args[0], pooled, threshold, _Builder(gradient))
        gradient.update_arg(0, masked)
        node.replace_all_uses_with(gradient)
    else:
        masked = _masked(gradient, activation, threshold, build)
        if memory_order(masked.meta["val"]) == memory_order(node.meta["val"]):
            node.replace_all_uses_with(masked)


def _is_plainly_forward(node: fx.Node) -> bool:
    return torch_dynamo.is_forward(node) and not torch_dynamo.is_checkpointed(node)


def _pooled_for(gradient: Any, x: fx.Node) -> fx.Node | None:
    """If `gradient` is the backward op of a max pool of `x`, that pool's result."""
    if function_name_of(gradient.target).removesuffix("_backward") not in _MAX_POOLS:
        return None
    pool = origin_of(gradient.args[-1])
    is_of_x = function_name_of(pool.target) in _MAX_POOLS and pool.args[0] is x
    return next(_results(pool, 0), None) if is_of_x and _is_plainly_forward(pool) else None


def _masked(gradient: fx.Node, activation: fx.Node, threshold: Any, build: _Builder) -> Any:
    with activation.graph.inserting_after(activation):
        is_off = _Builder(activation)(_ATEN.le.Scalar, activation, threshold)
    example = gradient.meta["val"]
    zero = build(_ATEN.scalar_tensor.default, 0, dtype=example.dtype, device=example.device)
    return build(_ATEN.where.self, is_off, zero, gradient)


_Rewrites = dict[str, Callable[[Any, _Builder], None]]
# Each round needs the one before it to have removed its dead nodes.
_SPLITS: _Rewrites = {
    "native_dropout": _dropout,
    "_log_softmax": _log_softmax,
    "_native_batch_norm_legit": partial(_norm, _batch_norm),
    "_native_batch_norm_legit_functional": partial(_norm, _batch_norm),
    "native_group_norm": partial(_norm, _group_norm),
    "native_layer_norm": partial(_norm, _layer_norm),
    "native_batch_norm_backward": _batch_norm_backward,
    "convolution_backward": _convolution_backward,
}
_MASKS: _Rewrites = {"threshold_backward": _threshold_backward}
_SAVINGS: _Rewrites = {
    **dict.fromkeys(functions_where(lambda op: 1 in op.reads_sizes_of), _forget_input),
    **dict.fromkeys(_MAX_POOLS, _narrow_indices),
    "convolution_backward": _forget_input_of_convolution,
    "new_empty_strided": _forget_strides,
}
