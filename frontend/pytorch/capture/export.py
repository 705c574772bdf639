"""Turns any PyTorch model into an `ExportedProgram` of functional ops that we know."""

import ast
import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from torchloom.base.errors import CompileError, TorchloomError
from torchloom.base.torch_autograd import faked_by_meta_kernels
from torchloom.base.torch_control import COND, WHILE_LOOP
from torchloom.base.torch_dynamo import python_kernels
from torchloom.base.torch_exports import (
    leaving_nothing_behind,
    set_guards_as_text,
    shapes_of,
    untrack_examples,
    without_effect_tokens,
)
from torchloom.base.torch_internals import (
    compile_lock,
    compiled_forward,
    sparing_other_threads,
    without_fake_cache,
    without_recorded_formats,
)
from torchloom.base.torch_number_hooks import deferring_violations, sizes_as_in_python
from torchloom.base.torch_numbers import complete_ranges
from torchloom.dialects.schemas import SCHEMAS
from torchloom.frontend.pytorch.aliases import remove_private_mutation
from torchloom.frontend.pytorch.autocast import (
    DEVICES,
    all_calls,
    autocast_only_on,
    graph_modules,
    shield_settled_ops,
    spell_out_inner_conversions,
    uses_autocast,
)
from torchloom.frontend.pytorch.capture.arguments import SHAPES_ADVICE, Arguments, arguments_of
from torchloom.frontend.pytorch.capture.autograd import NeedsAutograd, drop_unused_gradients
from torchloom.frontend.pytorch.capture.containers import without_classes
from torchloom.frontend.pytorch.capture.control_flow import traced_control_flow
from torchloom.frontend.pytorch.capture.converted_sizes import (
    following_conversions,
    require_importable_sizes,
)
from torchloom.frontend.pytorch.capture.detectors import traceable_detectors
from torchloom.frontend.pytorch.capture.exported_guards import guards_of, layout_questions
from torchloom.frontend.pytorch.capture.failures import explain
from torchloom.frontend.pytorch.capture.findings import Findings
from torchloom.frontend.pytorch.capture.float_plans import settled
from torchloom.frontend.pytorch.capture.guards import recording_guards
from torchloom.frontend.pytorch.capture.joins import Joins
from torchloom.frontend.pytorch.capture.numpy_sizes import sizes_for_numpy
from torchloom.frontend.pytorch.capture.observers import without_idle_observers
from torchloom.frontend.pytorch.capture.other_sides import with_other_sides
from torchloom.frontend.pytorch.capture.retraces import (
    ordered_mappings,
    refuse_random_programs,
    with_classes,
)
from torchloom.frontend.pytorch.capture.saved_exports import load_export
from torchloom.frontend.pytorch.capture.shifted_windows import size_generic_swin
from torchloom.frontend.pytorch.capture.shortcuts import passing_shortcuts
from torchloom.frontend.pytorch.capture.size_texts import sizes_in_digits
from torchloom.frontend.pytorch.capture.suppression import whole_batched_nms
from torchloom.frontend.pytorch.capture.torchscript import scripted_as_it_runs
from torchloom.frontend.pytorch.capture.traced_floats import Floats
from torchloom.frontend.pytorch.capture.tracing import Trace, TracedModel, floats_for, is_models_own
from torchloom.frontend.pytorch.capture.views import (
    EagerViews,
    UnbindAsSelects,
    erase_idle_contiguous,
)
from torchloom.frontend.pytorch.capture.vision import size_generic_torchvision
from torchloom.frontend.pytorch.capture.waivers import waive_for_small_sizes
from torchloom.frontend.pytorch.capture.watcher import Watcher
from torchloom.frontend.pytorch.operators import is_importable, op_name_of
from torchloom.frontend.pytorch.terms import Place, line_in
from torchloom.frontend.pytorch.whole_ops import (
    kernels_for_cells,
    kernels_for_recorded_ops,
    plain_resizes,
)
from torchloom.runtime.nesting import Typed, named_nodes


def capture(model: Any, example_inputs: Any, dynamic_shapes: Any) -> ExportedProgram:
    is_exported = isinstance(model, Path | ExportedProgram)
    if is_exported and dynamic_shapes is not None:
        raise CompileError("dynamic_shapes must be given when the program is exported")
    if not is_exported and not callable(model):
        kinds = "a module, a function, a traced or exported program, or a file's path"
        raise CompileError(f"the model must be {kinds}, but is {type(model).__name__}")
    if isinstance(model, type) and issubclass(model, torch.nn.Module):
        raise CompileError(f"the model is a class; pass an instance: {model.__name__}(...)")
    if not isinstance(
        dynamic_shapes,
        dict | list | tuple | torch.export.ShapesCollection | torch.export.AdditionalInputs | None,
    ):
        raise CompileError(f"dynamic_shapes is {dynamic_shapes!r}; {SHAPES_ADVICE}")
    if not is_exported and example_inputs is None:
        raise CompileError("example_inputs are needed to compile a module or a function")
    trace = Trace()
    # An exported program is finished: the caller's autocast applies only to what is traced here.
    try:
        with (
            compile_lock,
            leaving_nothing_behind(),
            sparing_other_threads(model),
            warnings.catch_warnings(),
            _without_logged_tracebacks(),
            autocast_only_on([] if is_exported else DEVICES),
        ):
            warnings.simplefilter("ignore", FutureWarning)
            warnings.filterwarnings(
                "ignore", r"The tensor attributes? \S*_flat_weights"
            )  # an RNN's
            if isinstance(model, Path):
                model = load_export(model)
            elif not is_exported:
                arguments = arguments_of(model, example_inputs, dynamic_shapes)
                trace.names = arguments.names
                export = partial(_export, scripted_as_it_runs(model, arguments.examples))
                with suppress(NeedsAutograd):
                    return with_other_sides(export, arguments, trace)
                warnings.filterwarnings("ignore", "The tensor attribute")  # that a hook has set
                trace = Trace(arguments.names)
                with torch.inference_mode(False):
                    return with_other_sides(export, arguments.for_autograd(), trace)
            return _in_known_ops(model if Findings.are_on(model) else _examined(model))
    except TorchloomError:
        raise
    except Exception as error:
        raise CompileError(explain(error, trace)) from error


@contextmanager
def _without_logged_tracebacks() -> Iterator[None]:
    """Torch logs these failures before it raises them, and our error says the same."""

    def is_shown(record: logging.LogRecord) -> bool:
        texts = ("Unable to find user code", "failed during evaluate_expr")
        return not record.exc_info and not any(text in str(record.msg) for text in texts)

    names = ("_subclasses.fake_tensor", "fx.experimental.symbolic_shapes")
    loggers = [logging.getLogger(f"torch.{name}") for name in names]
    for logger in loggers:
        logger.addFilter(is_shown)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_shown)


def _export(model: Any, arguments: Arguments, trace: Trace) -> ExportedProgram:
    def retrace(
        arguments: Arguments, quantile: float | None = None
    ) -> tuple[ExportedProgram | None, Watcher]:
        watcher, floats = Watcher(model, is_models_own, quantile), floats_for(plan)
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            other = _trace(model, arguments, Trace(route=trace.route.again()), watcher, floats)
            return other if floats.lacking.is_empty else None, watcher
        return None, watcher

    def attempt(floats: Floats) -> ExportedProgram:
        watchers.append(Watcher(model, is_models_own, None))
        trace.findings, trace.is_finished, trace.route.violation = Findings(), False, None
        extended = arguments.with_integers(floats.plan.integers.values())
        return _trace(model, extended, trace, watchers[-1], floats)

    watchers: list[Watcher] = []
    program, plan = settled(attempt, arguments.floats, trace.plan)
    trace.plan = plan
    watcher, findings = watchers[-1], trace.findings
    arguments = arguments.with_integers(plan.integers.values())
    refuse_random_programs(program, watcher, arguments, retrace)
    waive_for_small_sizes(program, arguments, retrace)
    findings.ordered = ordered_mappings(program, arguments, retrace)
    nests = ({"": arguments.template}, {"": findings.result})
    keeps_classes = all(any(isinstance(x, Typed) for _, x in named_nodes(n)) for n in nests)
    if watcher.sees_classes or keeps_classes:
        template = with_classes(program, arguments, retrace)
    else:
        template = without_classes(arguments.template, watcher.names)
    findings.arguments = dict(zip(arguments.names, template))
    return _in_known_ops(program, arguments.has_autograd)


def _trace(
    model: Any, arguments: Arguments, trace: Trace, watcher: Watcher, floats: Floats
) -> ExportedProgram:
    if isinstance(model, torch.jit.ScriptModule):
        model = compiled_forward(model)
    trace.joins, trace.codes = Joins(trace.route.joined), watcher.functions
    try:
        with (
            torch.no_grad(),
            sizes_as_in_python(),
            passing_shortcuts(),
            without_recorded_formats(),
            deferring_violations(partial(setattr, trace.route, "violation")),
            without_fake_cache() if arguments.dynamic_shapes else nullcontext(),
            trace.joins.in_place(),
            following_conversions(floats),
            sizes_in_digits(),
            sizes_for_numpy(),
            size_generic_torchvision(),
            size_generic_swin(),
            traced_control_flow(),
            whole_batched_nms(),
            traceable_detectors(),
            python_kernels(kernels_for_cells()),
        ):
            program = torch.export.export(
                TracedModel(model, arguments, trace, watcher, floats),
                arguments.examples,
                dynamic_shapes=arguments.dynamic_shapes,
                strict=False,
            )
    finally:
        watcher.snapshot.restore()
    if floats.has_followed:
        require_importable_sizes(program.graph)
    program.module_call_graph[0].signature.forward_arg_names = arguments.names
    untrack_examples(program)
    trace.findings.add_views(program)
    for module in graph_modules(program.graph_module):
        if arguments.has_autograd:
            drop_unused_gradients(module.graph)
        erase_idle_contiguous(module.graph)
        remove_private_mutation(module.graph)
        module.recompile()
    return trace.findings.attach_to(program)


def _examined(theirs: ExportedProgram) -> ExportedProgram:
    """A copy of a program that the user exported, with the findings that need no live trace."""
    if shapes := shapes_of(theirs):
        complete_ranges(shapes)
    findings = Findings(guards_of(theirs))
    if any(isinstance(guard.fact, ast.expr) for guard in findings.guards):
        findings.layout_questions = layout_questions(theirs)
    findings.add_views(theirs)
    return findings.attach_to(copy.copy(theirs))


def _in_known_ops(program: ExportedProgram, has_autograd: bool = False) -> ExportedProgram:
    """Has PyTorch remove mutation, and decompose the ops that we lack; ours stay whole."""
    program = without_idle_observers(program)
    calls = {node.target for node in all_calls(program.graph_module)} - {COND, WHILE_LOOP}
    if uses_autocast(program.graph_module):
        with python_kernels(kernels_for_recorded_ops()):
            spell_out_inner_conversions(program.graph_module)
        if has_autograd:
            shield_settled_ops(program.graph_module)
    elif all(map(is_importable, calls)):
        return program
    table = torch.export.default_decompositions().materialize()
    table |= {op: kernel for (op, _), kernel in kernels_for_cells().items()}
    findings, shapes = Findings.of(program), shapes_of(program)
    findings = replace(findings, guards=list(findings.guards))
    unguarded = copy.copy(program)
    set_guards_as_text(unguarded, [])

    def line() -> Place | None:
        return line_in(torch.fx.traceback.get_current_meta().get("stack_trace"))

    with (
        sizes_as_in_python(),
        passing_shortcuts(),
        without_recorded_formats(),
        python_kernels(kernels_for_recorded_ops()),
        faked_by_meta_kernels(plain_resizes()),
        recording_guards(findings.guards, set(), shapes, line, is_model=False),
        EagerViews(),
        UnbindAsSelects(),
    ):
        decomposed: ExportedProgram = unguarded.run_decompositions(
            {op: f for op, f in table.items() if op_name_of(op) not in SCHEMAS}
        )
    return findings.attach_to(without_effect_tokens(decomposed))
