"""A model's vector-Jacobian product, as a model of its own that capture can trace."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from torchloom.base.errors import CompileError
from torchloom.base.torch_autograd import leaves_behind
from torchloom.base.torch_internals import compiled_forward, is_fake, pytree
from torchloom.frontend.pytorch.autocast import autocast_only_on
from torchloom.frontend.pytorch.capture.arguments import SHAPES_ADVICE, arguments_of, by_position
from torchloom.frontend.pytorch.capture.autograd import NeedsAutograd
from torchloom.frontend.pytorch.capture.findings import user_inputs
from torchloom.frontend.pytorch.capture.gates import gate_by_results
from torchloom.frontend.pytorch.capture.grad_modes import run_alike_in_both_modes
from torchloom.frontend.pytorch.capture.saved_exports import load_export
from torchloom.frontend.pytorch.capture.symbolic_pools import TWINS, empty_in_order
from torchloom.frontend.pytorch.layouts import hint, hinted, memory_order
from torchloom.runtime.arrays import torch_tensors
from torchloom.runtime.calling import Calling
from torchloom.runtime.nesting import Leaf, Maybe, Typed, children_of
from torchloom.runtime.signature import TensorSpec

# A gradient has dynamic sizes of its own. This twin gives it the result's, without a guard.
TWINS.define("expand(Tensor self, SymInt[] size, *, bool implicit=False) -> Tensor")
TWINS.impl("expand", torch.ops.aten.expand.default, "CPU")
TWINS.impl("expand", lambda x, size, **_: empty_in_order(x, size, memory_order(x)), "Meta")


@dataclass
class Links:
    """What autograd links the results to, in any of the traces."""

    pairs: set[tuple[int, int]] = field(default_factory=set)  # of an argument and a result
    has_parameters: bool = False  # A tensor that is no argument requires a gradient too.


def _leaves(template: Any, given: Any) -> Iterator[tuple[int, Any]]:
    """What `given` has for each leaf of the template, with its position."""
    if isinstance(template, Typed | Maybe):
        template = template.tensor
    if isinstance(template, Leaf):
        yield template.position, given
    elif children := children_of(template):
        for key, child in children.items():
            yield from _leaves(child, (children_of(given) or {})[key])


def _tensors(template: Any, given: Any) -> dict[int, Tensor]:
    return {n: x for n, x in _leaves(template, given) if isinstance(x, Tensor)}


class Product(torch.nn.Module):
    """Takes the model's arguments, and then a list with a gradient for each of `results`."""

    def __init__(
        self,
        model: Callable[..., Any],
        calling: Calling,
        keywords: Sequence[str],
        arguments: Sequence[int],
        results: Sequence[int],
    ) -> None:
        super().__init__()
        self.model = compiled_forward(model) if isinstance(model, torch.jit.ScriptModule) else model
        links = Links()
        given = calling, keywords, arguments, results
        # A trace restores whatever it finds on a module, but does not look in closures.
        self.given: Callable[[], Any] = lambda: given
        self.links: Callable[[], Links] = lambda: links

    def forward(self, *args: Any) -> list[Tensor]:
        if not torch.is_grad_enabled():
            raise NeedsAutograd
        calling, keywords, arguments, results = self.given()
        *inputs, gradients = args
        leaves = _tensors(list(calling.parameters.values()), inputs)
        sources = [leaves[n].as_subclass(Tensor).requires_grad_() for n in arguments]
        count = len(inputs) - len(keywords)
        result = run_alike_in_both_modes(
            self.model,
            lambda xs: self.model(*xs[:count], **dict(zip(keywords, xs[count:]))),
            inputs,
        )
        outputs = {n: y.as_subclass(Tensor) for n, y in _tensors(calling.result, result).items()}
        outputs = {n: y for n, y in outputs.items() if y.requires_grad}
        self._note_links(dict(zip(map(id, sources), arguments)), outputs)
        if not outputs:
            return list(map(torch.zeros_like, sources))
        given = dict(zip(results, gradients))
        seeds = [torch.ops.torchloom.expand(given[n], y.shape) for n, y in outputs.items()]
        gate_by_results(list(outputs.values()), seeds)
        with autocast_only_on([]):  # Each backward op has the dtypes of its forward op.
            found = torch.autograd.grad([*outputs.values()], sources, seeds, materialize_grads=True)
        return list(found)

    def _note_links(self, sources: dict[int, int], outputs: dict[int, Tensor]) -> None:
        links = self.links()
        for n, y in outputs.items():
            for x in leaves_behind([y]):
                if id(x) in sources:
                    links.pairs.add((sources[id(x)], n))
                elif isinstance(x, torch.nn.Parameter) or not is_fake(x):
                    links.has_parameters = True


class Call:
    """A model with examples for its parameters in their order. The last ones may be `keywords`."""

    def __init__(self, model: Any, examples: Any, dynamic_shapes: Any, calling: Calling) -> None:
        self._calling = calling
        self._model = load_export(model) if isinstance(model, Path) else model
        if isinstance(self._model, ExportedProgram):
            self._take_exported(self._model)
        else:
            self._take_traced(examples, dynamic_shapes)

    def _take_traced(self, examples: Any, dynamic_shapes: Any) -> None:
        arguments = arguments_of(self._model, examples, dynamic_shapes)
        self._keywords = arguments.names if arguments.are_keywords else []
        self._examples = arguments.for_the_model(pytree.tree_leaves(arguments.examples))
        if isinstance(dynamic_shapes, dict):
            dynamic_shapes = by_position(dynamic_shapes, arguments.names)
        if not isinstance(dynamic_shapes, list | tuple | None):
            raise CompileError(f"gradients=True needs dynamic_shapes as a nest; {SHAPES_ADVICE}")
        self._dims = dynamic_shapes or [None] * len(arguments.names)

    def _take_exported(self, program: ExportedProgram) -> None:
        """The program itself checks each call, so its product may take any sizes."""
        fakes = [node.meta.get("val") for node in user_inputs(program)]
        args, kwargs = pytree.tree_unflatten(fakes, program.call_spec.in_spec)
        self._model, self._keywords = program.module(check_guards=False), list(kwargs)
        self._examples = pytree.tree_map(_example_like, (*args, *kwargs.values()))
        self._dims = pytree.tree_map(_dims_of, (*args, *kwargs.values()))

    def product(
        self, arguments: Sequence[int], results: dict[int, TensorSpec], device: str
    ) -> tuple[Product, Any, Any]:
        """The product for those arguments and results, its examples, and its `dynamic_shapes`."""
        gradients = [_example_for(spec, device) for spec in results.values()]
        dims = [
            {axis: Dim.AUTO for axis, size in enumerate(spec.sizes) if size is None}
            for spec in results.values()
        ]
        is_dynamic = any(dims) or any(x is not None for x in self._dims)
        model = Product(self._model, self._calling, self._keywords, arguments, list(results))
        return model, (*self._examples, gradients), (*self._dims, dims) if is_dynamic else None


def _example_for(spec: TensorSpec, device: str) -> Tensor:
    like = torch.empty((), dtype=torch_tensors().dtypes[spec.dtype], device=device)
    return empty_in_order(like, [2 if size is None else size for size in spec.sizes], spec.order)


def _example_like(x: Any) -> Any:
    if isinstance(x, Tensor):
        return torch.empty_strided(*hinted(x), dtype=x.dtype, device=x.device)
    return hint(x) if isinstance(x, torch.SymInt) else x


def _dims_of(x: Any) -> Any:
    if isinstance(x, Tensor):
        return {axis: Dim.AUTO for axis, n in enumerate(x.shape) if isinstance(n, torch.SymInt)}
    return Dim.AUTO if isinstance(x, torch.SymInt) else None
