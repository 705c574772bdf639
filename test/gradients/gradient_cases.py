"""Compares gradients with eager's. `"name": gradient_case(function, *inputs)` is one test."""

from dataclasses import replace

import torch
from harness import case, randn, tensors_of
from torch.utils import _pytree as pytree


def _floats(nest):
    return [x for x in tensors_of(nest) if x.is_floating_point()]


def vector_jacobian_product(function, wrt=None):
    """A function of the inputs, and then a list with a gradient for each float result."""

    def product(*arguments):
        *inputs, gradients = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
        sources = _floats(inputs if wrt is None else [inputs[n] for n in wrt])
        for x in sources:
            x.requires_grad_()
        with torch.enable_grad():
            pairs = [x for x in zip(_floats(function(*inputs)), gradients) if x[0].requires_grad]
            results, gradients = zip(*pairs)
            return torch.autograd.grad(results, sources, gradients, materialize_grads=True)

    return product


def gradient_case(function, *inputs, wrt=None, dynamic=None, also=(), reference=None, **options):
    """A `case` on the gradients of the float inputs, or of those at the positions `wrt`.

    The results' gradients are random, fixed, and laid out as the results. With `dynamic`, they are
    dynamic along each axis that differs in one of `also`.
    """

    def completed(inputs):
        results = _floats((reference or function)(*inputs))
        draws = (randn(*y.shape, seed=n + 100) for n, y in enumerate(results))
        return (*inputs, [torch.empty_like(y).copy_(x) for x, y in zip(draws, results)])

    class Lazy:
        """Eager runs when the test does, and not as the tests are collected."""

        def check(self):
            self.case().check()

        def case(self):
            first, *others = map(completed, (inputs, *also))
            made = case(vector_jacobian_product(function, wrt), *first, also=others, **options)
            if reference:
                made = replace(made, reference=vector_jacobian_product(reference, wrt))
            if dynamic is None:
                return made
            sizes = [_varying(*alike) for alike in zip(*(x[-1] for x in (first, *others)))]
            return replace(made, dynamic=(*dynamic, sizes))

    return Lazy()


def _varying(*tensors):
    axes = enumerate(zip(*(x.shape for x in tensors)))
    return {n: torch.export.Dim.DYNAMIC for n, sizes in axes if len(set(sizes)) > 1}
