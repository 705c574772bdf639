"""Imports a model's backward function, and compiles the parts of it that calls need."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from torchloom.base.collector import collector_paused
from torchloom.base.errors import CompileError, Diagnostic
from torchloom.base.progress import progress
from torchloom.dialects.functions import entry_function, order_of, result_attributes
from torchloom.dialects.targets import set_target
from torchloom.dialects.torch_types import ValueTensorType
from torchloom.driver.backward_functions import arguments_read, cut_down
from torchloom.driver.compilation import compile_module, import_entry, parse_source, source_of
from torchloom.driver.examples import flat_examples
from torchloom.lowering.backends import backend_of
from torchloom.runtime.builds import Build
from torchloom.runtime.calling import Calling
from torchloom.runtime.dependence import Dependence, Positions, Selection
from torchloom.runtime.saved import Gradients, Source
from torchloom.runtime.signature import TensorSpec

_CONSTANT_PARAMETERS = (
    "the model has parameters that require gradients, but they are constants of the program and "
    "get none; freeze them with requires_grad_(False), pass them as arguments, "
    'or train with torch.compile(model, backend="torchloom")'
)


def check_source(model: Any) -> None:
    if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() != ".pt2":
        message = "gradients=True needs a module, a function or an exported program of PyTorch"
        raise CompileError(Diagnostic(message, os.fspath(model)))


def _float_tensors(types: Sequence[Any]) -> dict[int, Any]:
    tensors = ((n, x.data) for n, x in enumerate(types) if isinstance(x, ValueTensorType))
    return {n: x for n, x in tensors if x.dtype and x.dtype.is_float}


def import_gradients(
    model: Any, example_inputs: Any, dynamic_shapes: Any, forward: ModuleOp, calling: Calling
) -> tuple[Gradients, Selection, list[str]]:
    """Also gives the selection that calls are likely to need, and warnings."""
    from torchloom.frontend.pytorch.capture.vjp import Call

    entry = entry_function(forward)
    floats, attributes = (
        tuple(_float_tensors(entry.function_type.inputs.data)),
        result_attributes(entry),
    )
    results = {
        n: TensorSpec("", x.dtype, x.sizes, order_of(attributes[n], len(x.sizes)))
        for n, x in _float_tensors(entry.function_type.outputs.data).items()
    }
    if not floats or not results:
        lacking = "results" if floats else "arguments"
        raise CompileError(f"gradients=True needs a float tensor among the model's {lacking}")
    marked: Positions = ()
    if example_inputs is not None:
        leaves = flat_examples(forward, calling, example_inputs)
        marked = tuple(n for n in floats if getattr(leaves[n], "requires_grad", False))
    source = Path(model) if isinstance(model, str | os.PathLike) else model
    call = Call(source, example_inputs, dynamic_shapes, calling)
    device = "cuda" if backend_of(forward).name == "cuda" else "cpu"

    def attempt(arguments: Positions, obstacle: str) -> tuple[Gradients, Selection, list[str]]:
        product, examples, dims = call.product(arguments, results, device)
        module, own = import_entry(product, examples, dims)
        if len(entry_function(module).args) != len(entry.args) + len(results):
            raise CompileError("its backward pass fixes a dynamic number")
        links = product.links()
        reaches = tuple(tuple(n for n in results if (x, n) in links.pairs) for x in arguments)
        reads = tuple(
            tuple(sorted(n for n in xs if n < len(entry.args))) for xs in arguments_read(module)
        )
        dependence = Dependence(arguments, tuple(results), reaches, reads, obstacle)
        likely = dependence.selection(marked or arguments, results)
        advice = [_CONSTANT_PARAMETERS] * links.has_parameters
        if own and len(own.advice) > len(calling.advice):
            advice += [f"in the backward pass: {text}" for text in own.advice]
        return Gradients(dependence, source_of(module), {}), likely, advice

    try:
        return attempt(floats, "")
    except CompileError as error:
        failure = error
    if marked and marked != floats:
        try:
            return attempt(marked, str(failure))
        except CompileError as error:
            failure = error
    advice = "; if an argument needs none, set requires_grad on the other examples"
    raise CompileError(
        f"cannot compile the gradients: {failure}{advice * (len(floats) > 1 and not marked)}"
    ) from failure


@collector_paused()
def compile_backward(
    source: Source, dependence: Dependence, selection: Selection, backend: str, threads: int | None
) -> Build:
    with progress() as announce:
        set_target(module := parse_source(source), None)
        cut_down(module, dependence, selection)
        return compile_module(module, None, backend, threads, announce)
