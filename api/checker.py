"""`check`: finds the first pass, and the model's line, whose results differ from eager's."""

import os
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from torchloom.base.errors import (
    CompileError,
    Diagnostic,
    InputError,
    MismatchError,
    TorchloomError,
)
from torchloom.base.progress import progress
from torchloom.base.target import CUDA
from torchloom.base.torch_internals import pytree
from torchloom.compiler import build_program, import_uncompiled
from torchloom.dialects.context import LoomContext
from torchloom.dialects.functions import entry_function, returned
from torchloom.dialects.locations import diagnostic, title_of
from torchloom.dialects.printer import to_text
from torchloom.dialects.targets import target_of
from torchloom.dialects.torch_types import ValueTensorType
from torchloom.dialects.verifier import verify
from torchloom.driver import pipelines
from torchloom.driver.compilation import level_of
from torchloom.driver.examples import check_arguments
from torchloom.driver.signatures import flat_calling
from torchloom.frontend.pytorch.eager import run_eagerly
from torchloom.frontend.sources import is_traced
from torchloom.lowering.expand import ExpandLoomOps
from torchloom.program import Program
from torchloom.runtime.arrays import torch_tensors
from torchloom.runtime.calling import Calling
from torchloom.runtime.nesting import Leaf, Maybe, Typed, children_of, fill
from torchloom.runtime.signature import describe

_IMPORT, _NATIVE, _SAVED = "import and plain lowering", "native code", "saved code"
_REQUANTIZING = ("torch-keep-integers", "torch-requantize")  # Near a tie, they may be a step off.

# Relative to a result's largest magnitude. They allow for the rounding of a whole network.
_TOLERANCES = {
    torch.float64: 1e-9,
    torch.float32: 1e-4,
    torch.float16: 2**-7,
    torch.bfloat16: 2**-4,
}


def check(model: Any, inputs: Any, *, dynamic_shapes: Any = None) -> str:
    """Runs `model` on positional `inputs` after each pass, and then as native code.

    Gives a report of the stages if all agree with eager PyTorch. Otherwise raises a
    `TorchloomError` that names the first stage and the first source line that do not.
    """
    if inputs is None:
        raise CompileError("check needs inputs to run the model on")
    args = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    args = pytree.tree_map_only(np.ndarray, lambda x: torch_tensors().from_numpy(x.copy()), args)
    module, calling = import_uncompiled(model, args if is_traced(model) else None, dynamic_shapes)
    if target_of(module) == CUDA:
        raise CompileError("check runs only on the CPU; move the model and its inputs there")
    nesting = calling or flat_calling(module)
    leaves = nesting.flatten(args, {}, len(entry_function(module).args))
    check_arguments(module, nesting, leaves)
    return check_module(module, leaves, model, calling)


@torch.no_grad()
def check_module(
    module: ModuleOp,
    inputs: Sequence[Any],
    model: Any,
    calling: Calling | None,
    saved: Program | None = None,
) -> str:
    """`check` for the `module` of a `model`, on flat inputs. `saved` code is a last stage."""
    if level_of(module) != "torch":
        raise CompileError("only a torch program can be compared with eager PyTorch")
    with progress() as announce:
        pipelines.run(module.clone(), pipelines.TO_CONTRACT)  # to report what cannot be compiled
        pipelines.run(module, "convert-torch-onnx-to-torch")  # Eager has no ONNX ops.
        expected, report = _expected(module, inputs, model, calling), list[str]()
        try:
            _check_stages(module, inputs, expected, report, announce)
        except MismatchError as error:
            if error.stage not in _REQUANTIZING:
                raise
            report.append(f"{error.stage}: differs from eager, as a quantized model may")
            report.append("From here on, the reference is the model in integers.")
            pipelines.run(module, pipelines.TO_CONTRACT, *_REQUANTIZING)
            expected = _expected(module, inputs, None, None)
            _check_stages(module, inputs, expected, report, announce)
    if saved:
        flat = Program(saved._executable, flat_calling(module))
        if failure := _failure(_SAVED, flat, inputs, expected):
            message = f"its code differs from eager, though its text does not: {failure}"
            raise MismatchError(_SAVED, Diagnostic(message))
        report.append(f"{_SAVED}: equal to eager")
    return "\n".join(report)


def _check_stages(
    module: ModuleOp,
    inputs: Sequence[Any],
    expected: Sequence[Any],
    report: list[str],
    announce: Callable[[str], None],
) -> None:
    for stage, snapshot in _stages(module):
        announce(f"checking {stage}")
        if failure := _failure(stage, snapshot, inputs, expected):
            culprit = _culprit(module, stage, inputs)
            place = diagnostic(culprit, title_of(culprit))
            message = f"{place.message} first differs from eager after {stage}: {failure}"
            raise MismatchError(stage, place._replace(message=message))
        report.append(f"{stage}: equal to eager")


def _expected(
    module: ModuleOp, inputs: Sequence[Any], model: Any, calling: Calling | None
) -> list[Any]:
    """The results of the model itself if it can be called, and otherwise those of its ops."""
    if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".pt2":
        with open(model, "rb") as file:
            model = torch.export.load(file)
    try:
        if calling is None or not (callable(model) or isinstance(model, ExportedProgram)):
            function, values = entry_function(module), _eager_values(module, inputs)
            return [values[x] for x in returned(function)]
        args, kwargs = list(fill(calling.parameters, inputs).values()), {}
        if isinstance(model, ExportedProgram):
            args, kwargs = pytree.tree_unflatten(pytree.tree_leaves(args), model.call_spec.in_spec)
            model = model.module()
        results = model(*args, **kwargs)
    except Exception as error:
        # Its errors name export's symbols, so raise ours if we have one.
        if isinstance(model, torch.fx.GraphModule):
            build_program(_runnable(module.clone()), None, "interpreter")(*inputs)
        raise InputError(f"eager PyTorch fails on these inputs: {error}") from error
    return list(_leaves(calling.result, results))


def _leaves(template: Any, nest: Any) -> Iterator[Any]:
    if isinstance(template, Typed):
        yield nest.as_subclass(torch.Tensor)
        yield from _leaves(template.attributes, vars(nest))
    elif isinstance(template, Maybe):
        yield from (nest, nest is not None)
    elif isinstance(template, Leaf):
        yield nest
    else:
        for key, child in (children_of(template) or {}).items():
            yield from _leaves(child, (children_of(nest) or {})[key])


def _eager_values(module: ModuleOp, inputs: Sequence[Any]) -> dict[SSAValue, Any]:
    """Every value, computed in eager. An op that eager lacks is lowered and interpreted instead."""
    function = entry_function(module)

    def plainly(op: Operation) -> Any:
        cut = _truncated(module, function.body.block.get_operation_index(op), op.results)
        return build_program(_runnable(cut), None, "interpreter")(*inputs)

    return run_eagerly(function, inputs, plainly)


def _stages(module: ModuleOp) -> Iterator[tuple[str, ModuleOp | TorchloomError]]:
    """The program after each pass that changes what would run, in a form that can run."""
    module, last = module.clone(), ""
    for stage in (_IMPORT, *pipelines.passes_of(pipelines.TO_LOOM, pipelines.TO_LOOPS)):
        try:
            if stage != _IMPORT:
                pipelines.run(module, stage)
            verify(module)
            snapshot = _runnable(module.clone())
        except CompileError as error:
            yield stage, error
            return
        if (text := to_text(snapshot)) != last:
            yield stage, snapshot
        last = text
    yield _NATIVE, module


def _runnable(module: ModuleOp) -> ModuleOp:
    if level_of(module) == "torch":
        steps = ("torch-rewrite-idioms", "torch-refine-shapes", "torch-decompose-complex-ops")
        pipelines.run(module, *steps, "convert-torch-to-loom")
    ExpandLoomOps(keep=("loom.convolution",)).apply(LoomContext(), module)
    return module


def _failure(
    stage: str,
    program: ModuleOp | Program | TorchloomError,
    inputs: Sequence[Any],
    expected: Sequence[Any],
) -> str | None:
    if isinstance(program, TorchloomError):
        return str(program)
    try:
        if isinstance(program, ModuleOp):
            program = build_program(program, None, "native" if stage == _NATIVE else "interpreter")
        results = program(*inputs)
    except TorchloomError as error:
        return str(error)
    results = [] if results is None else pytree.tree_leaves(results)
    if len(results) != len(expected):
        return f"there are {len(results)} results instead of {len(expected)}"
    pairs = ((x, x if y is None else y) for x, y in zip(results, expected))  # It may be absent.
    failures = (_difference(*map(torch.as_tensor, pair)) for pair in pairs)
    return next((f"result {n} {failure}" for n, failure in enumerate(failures) if failure), None)


def _difference(actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        ours, theirs = (describe(x.dtype, x.shape) for x in (actual, expected))
        return f"is {ours} instead of {theirs}"
    largest = expected.double().nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    tolerance = _TOLERANCES.get(expected.dtype, 0) * largest
    wrong = ~torch.isclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    first = f"{actual[at].item():.7g} instead of {expected[at].item():.7g} at {list(at)}"
    return f"has {int(wrong.sum())} of {wrong.numel()} elements wrong, the first being {first}"


def _culprit(module: ModuleOp, stage: str, inputs: Sequence[Any]) -> Operation:
    """The earliest op such that the program, cut off after it, is wrong by `stage`."""
    function = entry_function(module)
    ops, values = list(function.body.ops), _eager_values(module, inputs)
    cuts = [n for n, op in enumerate(ops) if op.operands and any(map(_is_tensor, op.results))]

    def is_wrong(cut: int) -> bool:
        later = set(ops[cut + 1 :])
        alive = [
            x
            for op in ops[: cut + 1]
            for x in op.results
            if op.operands and _is_tensor(x) and not later.isdisjoint(_top_users(x))
        ]
        stages = list(_stages(_truncated(module, cut, alive)))
        name, program = next((entry for entry in stages if entry[0] == stage), stages[-1])
        return _failure(name, program, inputs, [values[x] for x in alive]) is not None

    return ops[cuts[min(bisect_left(cuts, True, key=is_wrong), len(cuts) - 1)]] if cuts else ops[-1]


def _top_users(x: SSAValue) -> Iterator[Operation | None]:
    """The ops beside the one that gives `x` that use it, if only within their regions."""
    block: Any = x.owner.parent
    return (block.find_ancestor_op_in_block(use.operation) for use in x.uses)


def _is_tensor(x: SSAValue) -> bool:
    return isinstance(x.type, ValueTensorType)


def _truncated(module: ModuleOp, last: int, results: Sequence[SSAValue]) -> ModuleOp:
    copies: dict[SSAValue, SSAValue] = {}
    function = entry_function(module := module.clone(copies))
    for op in reversed(list(function.body.ops)[last + 1 :]):
        function.body.block.erase_op(op)
    function.body.block.add_op(func.ReturnOp(*(copies[x] for x in results)))
    function.res_attrs = None
    function.update_function_type()
    return module
