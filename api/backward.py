"""Joins a program and its backward programs into a node of PyTorch's autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchloom.base.errors import InputError, TorchloomError
from torchloom.base.torch_calls import hide_from_dynamo
from torchloom.base.torch_tensors import in_memory, is_batched, is_in_transform
from torchloom.runtime.dependence import Dependence, Selection

Passes = tuple[Dependence, Callable[[Sequence[Any]], Sequence[Any]], Callable[[Selection], Any]]
"""Also what runs the forward program on flat arguments, and what gives a backward program."""
_TORCH_COMPILE = 'torch.compile(model, backend="torchloom")'


def wanting_gradients(leaves: Sequence[Any]) -> list[int]:
    """The positions of the arguments that autograd tracks now."""
    tensors = [(n, x) for n, x in enumerate(leaves) if isinstance(x, Tensor)]
    if any(forward_ad.unpack_dual(x).tangent is not None for _, x in tensors):
        raise InputError("a program has no forward-mode gradients, but an argument is a dual")
    wanted = [n for n, x in tensors if x.requires_grad] if torch.is_grad_enabled() else []
    if wanted and is_in_transform():
        raise InputError(
            "a program has no gradients within torch.vmap or another transform of torch.func; "
            f"use torch.autograd, or {_TORCH_COMPILE}"
        )
    return wanted


def _detached(values: Sequence[Any]) -> list[Any]:
    return [x.detach() if isinstance(x, Tensor) and x.requires_grad else x for x in values]


def _kept(x: Any, is_read: bool) -> Any:
    """What the backward program gets for an argument. If it needs only the sizes, no memory."""
    if isinstance(x, np.ndarray):  # Autograd would not notice a write to it.
        return x.copy("K") if is_read or x.dtype.kind in "biu" else np.empty((0, *x.shape), x.dtype)
    if isinstance(x, Tensor) and x.is_floating_point() and not is_read:
        return x.new_empty((0, *x.shape))
    return x


class ProgramCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, wanted: Sequence[int], *leaves: Any) -> Any:
        dependence, run, ctx.backward_program = passes
        results = run(_detached(leaves))
        selection = dependence.selection(wanted, dependence.results)
        read = dependence.read_for(selection.arguments)
        kept = [_kept(x, n in read) for n, x in enumerate(leaves)]
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in kept))
        ctx.others = [None if isinstance(x, Tensor) else x for x in kept]
        ctx.dependence, ctx.wanted, ctx.read = dependence, selection.arguments, read
        ctx.results = {n: (results[n].shape, results[n].dtype) for n in dependence.results}
        ctx.set_materialize_grads(False)
        constant = (y for n, y in enumerate(results) if n not in selection.results)
        ctx.mark_non_differentiable(*(y for y in constant if isinstance(y, Tensor)))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        dependence, found = ctx.dependence, dict[int, Tensor]()
        given = [n for n, x in enumerate(gradients) if x is not None]
        if any(is_batched(gradients[n]) for n in given):
            raise InputError(
                "a program's backward pass takes one gradient at a time, not a batch as from "
                "vectorize=True, is_grads_batched=True or torch.vmap; "
                f"do without those, or use {_TORCH_COMPILE}"
            )
        if (selection := dependence.selection(ctx.wanted, given)).arguments:
            read, device = dependence.read_for(selection.arguments), gradients[given[0]].device
            kept = (y if x is None else x for x, y in zip(ctx.saved_tensors, ctx.others))
            inputs = [_kept(x, n in read) if n in ctx.read else x for n, x in enumerate(kept)]
            inputs += [
                in_memory(gradients[n])
                if n in selection.results
                else torch.empty((0, *shape), dtype=dtype, device=device)
                for n, (shape, dtype) in ctx.results.items()
            ]
            program = ctx.backward_program(selection)
            run = _BackwardCall.apply if torch.is_grad_enabled() else _run
            found = dict(zip(selection.arguments, run(program, *inputs)))
        return None, None, *(found.get(n) for n in range(len(ctx.others)))


hide_from_dynamo(ProgramCall.backward)  # A compiled function may run the backward pass.


def _run(program: Callable[..., Any], *inputs: Any) -> tuple[Tensor, ...]:
    results = program(*_detached(inputs))
    return results if isinstance(results, tuple) else (results,)


class _BackwardCall(torch.autograd.Function):
    """With `create_graph`, a gradient must not pass for a constant."""

    @staticmethod
    def forward(ctx: Any, program: Callable[..., Any], *inputs: Any) -> Any:
        return _run(program, *inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise TorchloomError(
            "a program has no second derivatives; take the first within the compiled model, "
            f"with create_graph=True, or use {_TORCH_COMPILE}"
        )
