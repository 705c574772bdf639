"""Gives our twin ops the gradients of the ops that they stand for.

A twin's gradient is the twin of aten's backward op, whose parameters have the same names.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from torchloom.base.errors import CompileError
from torchloom.base.torch_internals import pytree, schema_of
from torchloom.frontend.pytorch.capture.eager_layouts import eager_order
from torchloom.frontend.pytorch.capture.symbolic_pools import TWINS, empty_in_order
from torchloom.frontend.pytorch.operators import op_name_of
from torchloom.shape_lib.rules import OPS

_TWINS, _ATEN = torch.ops.torchloom, torch.ops.aten


class _WithGradient(torch.autograd.Function):
    """`forward(*inputs)`. `backward(gradient, inputs, results)` gives the first one's gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(forward: Any, backward: Any, *inputs: Any) -> Any:
        return forward(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _, ctx.rule, *tensors = inputs
        ctx.count = len(tensors)
        ctx.save_for_backward(*tensors, *(y for y in pytree.tree_leaves(output)[1:]))

    @staticmethod
    def backward(ctx: Any, gradient: Any, *_: Any) -> Any:
        saved, count = ctx.saved_tensors, ctx.count
        return None, None, ctx.rule(gradient, saved[:count], saved[count:]), *[None] * (count - 1)


def without_gradient(name: str, function: Callable[[], Any], sources: Sequence[Any]) -> Any:
    """The results of `function`, from which a backward pass to `sources` is an error."""

    def refuse(*_: Any) -> None:
        raise CompileError(f"the gradient of {name} is not supported")

    sources = [x for x in sources if isinstance(x, torch.Tensor) and x.requires_grad]
    return _WithGradient.apply(lambda *_: function(), refuse, *sources) if sources else function()


def call_twin(twin: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls one of our own ops so that autograd can pass it."""
    name = op_name_of(twin)
    if OPS[name].pooled_axes == 1:
        return _as_one_row(name, kwargs)
    if hasattr(_TWINS, with_indices := f"{name}_with_indices"):
        return call_twin(getattr(_TWINS, with_indices), **kwargs)[0]
    if not hasattr(_ATEN, f"{name}_backward"):
        call = partial(twin, *args, **kwargs)
        return without_gradient(name, call, pytree.tree_leaves((args, kwargs)))
    op = getattr(_ATEN, name).default
    named = dict(zip((p.name for p in schema_of(op).arguments), args)) | kwargs
    first = named.pop("input" if kwargs else next(iter(named)))

    def backward(gradient: torch.Tensor, inputs: Any, others: Any) -> Any:
        given = named | {"self": inputs[0], "input_size": inputs[0].shape}
        given |= zip(["indices"], others)
        backward = _backward_twin(f"{name}_backward")
        operands = [gradient, *(given[p.name] for p in schema_of(backward).arguments[1:])]
        return without_gradient(f"{name}_backward", partial(backward, *operands), [gradient])

    return _WithGradient.apply(lambda x: twin(x, *named.values()), backward, first)


def whole_affine_grid_backward(gradient: torch.Tensor, *options: Any) -> Any:
    """PyTorch's own builds the grid of pixel centres, at fixed sizes, for a matrix product."""
    twin = _backward_twin("affine_grid_generator_backward")

    def backward(theta: torch.Tensor, *_: Any) -> Any:
        return call_twin(_TWINS.affine_grid_generator.default, theta, *options)

    return _WithGradient.apply(lambda x: twin(x, *options), backward, gradient)


def _as_one_row(name: str, arguments: dict[str, Any]) -> Any:
    """A pool of sequences has no backward op. Eager pools images of height 1."""
    x, name = arguments["input"], name.replace("1d", "2d")
    options = {
        key: [int(key != "padding"), *value] if isinstance(value, list) and value else value
        for key, value in arguments.items()
    } | {"input": x.unsqueeze(-2)}
    if name == "avg_pool2d":
        options["divisor_override"] = None
    if hasattr(_TWINS, name):
        results = call_twin(getattr(_TWINS, name), **options)
    else:
        results = getattr(_ATEN, name)(*options.values())
    return pytree.tree_map(lambda y: y.squeeze(-2), results)


@cache
def _backward_twin(name: str) -> Any:
    op = getattr(_ATEN, name).default
    schema = str(schema_of(op)).removeprefix("aten::")
    TWINS.define(schema.replace(", int", ", SymInt").replace("float?", "Scalar?"))
    TWINS.impl(name, op, "CompositeExplicitAutograd")
    TWINS.impl(name, partial(_fake_gradient, name), "Meta")
    return getattr(_TWINS, name).default


def _fake_gradient(name: str, gradient: torch.Tensor, x: Any, *others: Any) -> torch.Tensor:
    if OPS[name.removesuffix("_backward")].is_resize:
        return empty_in_order(gradient, others[0], eager_order(name, gradient))
    if not isinstance(x, torch.Tensor):  # the size of an affine grid
        return gradient.new_empty((x[0], len(x) - 1, len(x) - 2)).mT
    return empty_in_order(gradient, x.shape, eager_order(name.removesuffix("_backward"), x))
