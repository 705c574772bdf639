"""PyTorch's private or experimental API, each use with the reason for it.

To support another release of PyTorch, start here, and then see the other `torch_` modules.
Any layer may import this module.
"""

# The version is checked first, so that its warning comes before an import that fails.
# ruff: noqa: E402

import linecache
import math
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, reduce
from itertools import islice
from typing import Any

import sympy
import torch

OLDEST, NEWEST = (2, 11), (2, 16)

if not OLDEST <= tuple(map(int, torch.__version__.split(".")[:2])) <= NEWEST:
    warnings.warn(
        "torchloom is tested with PyTorch {}.{} to {}.{}, ".format(*OLDEST, *NEWEST)
        + f"but this is {torch.__version__}; compare its results with eager's by torchloom.check",
        stacklevel=2,
    )

from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config as dynamo_config
from torch._dynamo.convert_frame import compile_lock
from torch._export import non_strict_utils
from torch._export.utils import (
    _collect_all_valid_cia_ops_for_aten_namespace,
    _get_shape_env_from_gm,
)
from torch._guards import detect_fake_mode
from torch._library.fake_impl import FakeImplCtx
from torch._ops import OpOverload, OpOverloadPacket
from torch._prims_common import are_strides_like_channels_last_or_false
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    UnsupportedOperatorException,
    is_fake,
)
from torch.export import Dim, ExportedProgram
from torch.export import _trace as export_steps
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
from torch.fx._symbolic_trace import _Patcher
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental import sym_node, symbolic_shapes
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import (
    ConstraintViolationError,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    statically_known_true,
)
from torch.fx.graph import magic_methods
from torch.fx.graph_module import _loader
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.functions import FloorDiv, Identity, Mod, PythonMod

__all__ = [
    "FakeTensor",  # the class of traced tensors, whose methods can be watched
    "GuardOnDataDependentSymNode",  # tells a branch on data from a failure of the model
    "OpOverload",  # the type of a graph's ops
    "OpOverloadPacket",  # the type of `torch.ops.aten.add`
    "ShapeEnv",  # holds what a trace knows and assumes of sizes
    "StorageWeakRef",  # tells which fake tensors share memory
    "are_strides_like_channels_last_or_false",  # eager's `suggest_memory_format`, for numbers
    "compile_lock",  # Tracing changes global state. Dynamo holds this lock while it does.
    "is_fake",  # tells a traced tensor from one that the model refers to
    "magic_methods",  # how a graph's operators are written in Python
    "pytree",  # export describes its arguments and results in these terms
    "statically_known_true",  # asks about sizes without adding a guard
]

# What a call raises if there is no fake kernel to tell the sizes of its results.
UNTRACEABLE = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)

# A child would inherit the lock, and that state, from a thread that it does not have.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compile_lock.acquire,
        after_in_parent=compile_lock.release,
        after_in_child=compile_lock.release,
    )


def _by_thread(own: Callable[..., Any], others: Callable[..., Any]) -> Callable[..., Any]:
    thread = threading.get_ident()
    return lambda *args, **kwargs: (own if threading.get_ident() == thread else others)(
        *args, **kwargs
    )


@contextmanager
def _replaced(owner: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    original, is_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, function)
    try:
        yield
    finally:
        setattr(owner, name, original) if is_own else delattr(owner, name)


@contextmanager
def patched(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """For this thread alone. `replacement` gets the original function, and a call's arguments."""
    original, is_active = getattr(owner, name), True

    def own(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    try:
        with _replaced(owner, name, _by_thread(own, original)):
            yield
    finally:
        is_active = False  # A module that was imported meanwhile may have kept it.


@contextmanager
def sparing_other_threads(model: Any) -> Iterator[None]:
    """Hides export's patches (`min`, `max`, module calls, fake weights) from other threads."""
    state = {
        (id(module), name): x
        for module in (model.modules() if isinstance(model, torch.nn.Module) else ())
        for name, x in [*module._parameters.items(), *module._buffers.items()]
    }
    attribute, extreme = torch.nn.Module.__getattr__, non_strict_utils._tensor_min_max

    def real_attribute(module: Any, name: str) -> Any:
        x = attribute(module, name)
        return state.get((id(module), name), x) if is_fake(x) else x

    def real_extreme(*args: Any, real_callable: Any, tensor_callable: Any, **kwargs: Any) -> Any:
        return real_callable(*args, **kwargs)

    def patch_method(
        original: Any, patcher: Any, cls: type, name: str, new: Any, **kwargs: Any
    ) -> Any:
        return original(patcher, cls, name, _by_thread(new, getattr(cls, name)), **kwargs)

    with (
        _replaced(torch.nn.Module, "__getattr__", _by_thread(attribute, real_attribute)),
        _replaced(non_strict_utils, "_tensor_min_max", _by_thread(extreme, real_extreme)),
        patched(_Patcher, "patch_method", patch_method),
    ):
        yield


# Ops

sym_sqrt = torch._sym_sqrt  # type: ignore[attr-defined]  # what a graph calls for `math.sqrt`
native_layers = torch._C._nn  # where `interpolate` finds each resize
python_assertion = torch._assert  # what libraries write for `assert`, so that FX can trace it
insist_on = torch._check  # tells the trace a fact about sizes, which the program then checks
metadata_assertion = torch.ops.aten._assert_tensor_metadata.default  # is never dropped as unused
assert_on_data = torch._assert_async  # a graph keeps it, where an `assert` would be a branch


def schema_of(callee: Any) -> Any:
    """An op's parameters, their defaults, and which it writes to. None for a Python function."""
    return getattr(callee, "_schema", None)


def has_autocast_rule(op: OpOverload[Any, Any]) -> bool:
    """Only the dispatcher knows which ops the CPU's autocast converts the arguments of."""
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.AutocastCPU)


def compiled_forward(module: torch.jit.ScriptModule) -> Any:
    """Export mistakes a scripted module for its Python class, but takes its method."""
    return module._c._get_method("forward")


def is_held_by_torch(x: torch.Tensor) -> bool:
    """Whether more than Python refers to it, as a TorchScript module does to its buffers."""
    return bool(x._use_count() > 1)  # type: ignore[attr-defined]


def python_behind(model: Any) -> Any:
    """The function that a trace runs in place of a TorchScript function, if the model is one."""
    is_scripted = isinstance(model, torch.jit.ScriptFunction)
    return getattr(model, "_torchdynamo_inline", None) if is_scripted else None


def raw_stream_getter() -> Any:
    """`torch.cuda.current_stream` takes longer than a launch. This is what Triton calls."""
    return torch._C._cuda_getCurrentRawStream


# Traces


def current_tracer() -> Any:
    """What is recording a graph. None while a recorded op computes its fake result."""
    return getattr(get_proxy_mode(), "tracer", None)


def current_shapes() -> Any:
    """The `ShapeEnv` of the trace in progress, for the user's names of its symbols."""
    return getattr(detect_fake_mode(), "shape_env", None)


def node_of(x: torch.Tensor, tracer: Any) -> fx.Node | None:
    """The node that gives a fake tensor, from which its real value may be computed."""
    slot = get_proxy_slot(x, tracer, None)
    return None if slot is None else slot.proxy.node


@contextmanager
def outside_of_the_trace() -> Iterator[None]:
    """Ops on real tensors run in eager, and are not recorded."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def subclasses_override_functions() -> bool:
    """False while a subclass's `__torch_function__` calls the function that it overrides."""
    return torch._C._is_torch_function_enabled()


def call_on_fakes(callee: Any, args: Any, kwargs: Any) -> Any:
    """An op's result for the examples of a graph; None if there are none among its arguments."""
    if (fake_mode := detect_fake_mode(args)) is None:
        return None
    # PyTorch's C++ kernels would fix dynamic sizes; its Python ones are what export traced.
    with fake_mode, enable_python_dispatcher(), ExitStack() as stack:
        if shapes := fake_mode.shape_env:  # The next trace would look for a size made from data.
            stack.enter_context(shapes.ignore_fresh_unbacked_symbols())
        return callee(*args, **kwargs)


# Symbolic numbers


def expression_of(number: Any) -> Any:
    """An `int` or a `SymInt` as a SymPy tree, which no public function gives."""
    return sympy.Integer(number) if isinstance(number, int) else number.node.expr


def symbol_of(size: torch.SymInt) -> Any:
    """An input's own symbol. In `expression_of`, whatever it was found to equal takes its place."""
    return size.node._expr


def shapes_behind(number: Any) -> Any:
    return number.node.shape_env


def depends_on_data(number: Any) -> bool:
    return not number.node.has_hint()


def example_of(number: Any) -> Any:
    """Its value for the example inputs. Asking with `int` or `float` would fix it."""
    return number.node.hint


def dynamic_range(dim: Any) -> tuple[Any, Any] | None:
    """The limits of `Dim.DYNAMIC` or `Dim.AUTO`, whose class is private. None for anything else."""
    is_hint = isinstance(dim, type(Dim.AUTO))
    return (dim.min, dim.max) if is_hint and dim.type != Dim.STATIC.type else None


def as_subclass_of_sym_int(cls: type, number: torch.SymInt) -> Any:
    """The same traced number, as an instance of `cls`."""
    return cls(number.node)


@contextmanager
def sizes_as_in_python() -> Iterator[None]:
    """Keeps a trace from deciding questions by rules that Python's numbers do not follow.

    It would take a dynamic size to be at least 2, and arithmetic on floats to be associative.
    """

    def create_symbol(original: Any, shapes: Any, val: Any, *args: Any, **kwargs: Any) -> Any:
        is_zero = isinstance(val, int) and val == 0  # It would be positive all the same.
        with patched(symbolic_shapes, "make_symbol", nonnegative) if is_zero else nullcontext():
            return original(shapes, val, *args, **kwargs)

    def nonnegative(original: Any, *args: Any, positive: Any, **facts: Any) -> Any:
        return original(*args, nonnegative=positive, **facts)

    def bracketed(x: Any) -> Any:
        if x.pytype is not float or not (x.expr.is_Add or x.expr.is_Mul):
            return x
        return SymNode(Identity(x.expr), x.shape_env, float, x.hint, fx_node=x.fx_node)

    def unbracketed(x: Any) -> Any:
        """SymPy cannot compute with a number in brackets, as when a size is fixed later."""
        return x if x.is_Number else None

    def arithmetic(original: Any, *operands: Any) -> Any:
        # A tracer records the call, and then repeats it to get the result.
        return original(*(operands if current_tracer() else map(bracketed, operands)))

    def extreme(original: Any, *args: Any, tensor_callable: Any, **kwargs: Any) -> Any:
        """Export has `min` and `max` add no guard for integers. This does the same for floats."""
        numbers = args[0] if len(args) == 1 and type(args[0]) in (list, tuple) else args
        is_symbolic = any(isinstance(x, torch.SymFloat) for x in numbers)
        if "key" in kwargs or len(numbers) < 2 or not is_symbolic or not all(map(finite, numbers)):
            return original(*args, tensor_callable=tensor_callable, **kwargs)
        return reduce(torch.sym_max if tensor_callable is torch.maximum else torch.sym_min, numbers)

    def finite(x: Any) -> bool:
        if isinstance(x, torch.SymFloat):
            return not depends_on_data(x)
        return type(x) is float and math.isfinite(x)

    def size_from_data(original: Any, context: Any, **limits: Any) -> Any:
        """The deprecated form, which torchvision's `nms` uses, starts at 2."""
        return context.new_dynamic_size(**limits)

    with ExitStack() as stack:
        if hasattr(FakeImplCtx, "create_unbacked_symint"):
            stack.enter_context(patched(FakeImplCtx, "create_unbacked_symint", size_from_data))
        stack.enter_context(_replaced(Identity, "eval", staticmethod(unbracketed)))
        stack.enter_context(patched(non_strict_utils, "_tensor_min_max", extreme))
        stack.enter_context(shape_config.patch(backed_size_oblivious=True))  # type: ignore[attr-defined]
        stack.enter_context(patched(ShapeEnv, "create_symbol", create_symbol))
        for name in ("_add", "_sub", "_mul"):
            stack.enter_context(patched(SymNode, name, arithmetic))
        stack.enter_context(_plain_multiples())
        yield


def _rounded_up(total: Any) -> Any:
    """`k * ((n + k - 1) // k)` for `n + -n % k`, however that is spelled. Otherwise None."""
    for padding in total.args if total.is_Add else ():
        if not (
            isinstance(padding, Mod | PythonMod) and (k := padding.args[1]).is_Integer and k > 1
        ):
            continue
        n, parts = total - padding, (total - padding + padding.args[0]).as_coefficients_dict()
        same = {x: x.args[0] for x in parts if isinstance(x, Mod | PythonMod) and x.args[1] == k}
        rest = sympy.Add(*(factor * same.get(x, x) for x, factor in parts.items()))
        if all(factor % k == 0 for factor in rest.as_coefficients_dict().values()):
            return k * FloorDiv(n + k - 1, k)
    return None


@contextmanager
def _plain_multiples() -> Iterator[None]:
    """Shows SymPy that a padded size is a multiple. Its windows then trace much faster."""

    def add(original: Any, *operands: Any) -> Any:
        x = original(*operands)
        if current_tracer() or x.pytype is not int or (multiple := _rounded_up(x.expr)) is None:
            return x
        return SymNode(multiple, x.shape_env, int, x.hint, fx_node=x.fx_node)

    with patched(SymNode, "_add", add):
        yield


def without_fake_cache() -> Any:
    """For dynamic sizes, storing an op's fake result can take longer than computing it."""
    return dynamo_config.patch(fake_tensor_cache_enabled=False)


@contextmanager
def answering_questions(listen: Callable[[Any, bool], bool]) -> Iterator[None]:
    """Calls `listen` with each condition on sizes that code tests, as it holds for the examples.

    Export's own list lacks any that follows from earlier ones. The second argument says that the
    code insists on the fact, by `torch._check` or `int`, where a branch would take either answer.
    The trace learns the fact, and simplifies by it, only if `listen` returns true.
    """
    is_checking = False

    def check(original: Any, *args: Any) -> Any:
        nonlocal is_checking
        is_checking = True
        try:
            return original(*args)
        finally:
            is_checking = False

    def evaluate(original: Any, shapes: Any, question: Any, *args: Any, **kwargs: Any) -> Any:
        ask = partial(original, shapes, question, *args, **kwargs)
        if not question.free_symbols or shapes._suppress_guards_tls():
            return ask()
        if not question.free_symbols <= shapes.backed_var_to_val.keys():
            known, answer = len(shapes.guards), ask()  # It involves data, but may not need it.
            for guard in shapes.guards[known:]:
                listen(guard.expr, True)
            return answer
        with shapes.suppress_guards():
            answer = ask()
        if isinstance(question, sympy.Expr):
            learns = listen(sympy.Eq(question, answer, evaluate=False), True)
        else:
            learns = listen(question if answer else ~question, is_checking)
        return ask() if learns else answer

    with patched(ShapeEnv, "evaluate_expr", evaluate), patched(SymNode, "expect_true", check):
        yield


@contextmanager
def answering_branches(answer: Callable[[torch.SymBool], bool | None]) -> Iterator[None]:
    """Lets `answer` decide a condition, of which the trace then knows nothing, or give None."""

    def guard(original: Any, node: Any, *args: Any) -> bool:
        value = answer(torch.SymBool(node)) if node.expr.free_symbols else None
        return bool(original(node, *args)) if value is None else value

    with patched(SymNode, "guard_bool", guard):
        yield


@contextmanager
def answering_on_data(answer: Callable[[torch.SymBool], bool | None]) -> Iterator[None]:
    """Calls `answer` where a condition depends on data. If it gives None, the trace tries again."""

    def guard(original: Any, node: Any, *args: Any) -> bool:
        try:
            return bool(original(node, *args))
        except GuardOnDataDependentSymNode:
            value = answer(torch.SymBool(node))
        return bool(original(node, *args)) if value is None else value

    with patched(SymNode, "guard_bool", guard):
        yield


@contextmanager
def deferring_violations(note: Callable[[Exception], None]) -> Iterator[None]:
    """Lets an export finish whose guards exclude some of the sizes that a `Dim` allows."""

    def solve(original: Any, *args: Any, **kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
        except ConstraintViolationError as error:
            note(error)

    with patched(export_steps, "produce_guards_and_solve_constraints", solve):
        yield


@contextmanager
def noticing_arithmetic(notice: Callable[[str, Any, list[Any], Any], None]) -> Iterator[None]:
    """Tells of operations that SymPy may simplify: their name, function, operands and result."""

    def operate(name: str, original: Any, *operands: Any) -> Any:
        result = original(*operands)
        if current_tracer():  # It records the call, and then repeats it to get the result.
            notice(name, sym_node.magic_methods[name], [x.expr for x in operands], result.expr)
        return result

    names = "eq ne lt le gt ge sym_min sym_max abs int_truediv float_truediv int_floordiv mod"
    with ExitStack() as stack:
        for name in names.split():
            stack.enter_context(patched(SymNode, f"_{name}", partial(operate, name)))
        yield


@contextmanager
def noticing_plain_numbers(notice: Callable[[bool], None]) -> Iterator[None]:
    """Tells when Python needs a traced number as a plain one, and whether it depends on data."""

    def fix(original: Any, number: Any, *args: Any) -> Any:
        notice(not number.has_hint())
        return original(number, *args)

    with patched(SymNode, "guard_int", fix), patched(SymNode, "guard_float", fix):
        yield


def ask_about_layout(x: torch.Tensor) -> None:
    """As a tracer does for each result that it records."""
    _extract_tensor_metadata(x)


def complete_ranges(shapes: Any) -> None:
    """A loaded program has no range for the strides of an input with gaps, and a retrace fails."""
    for symbol in shapes.backed_var_to_val.keys() - shapes.var_to_range.keys():
        if symbol.is_Symbol:
            shapes.var_to_range[symbol] = shapes._default_value_range()


def is_about_strides(expression: Any, shapes: Any) -> bool:
    """Whether it has a symbol for a stride or an offset of an input with gaps."""
    sources = (shapes.var_to_sources.get(symbol, ()) for symbol in expression.free_symbols)
    names = (getattr(getattr(source[0], "prop", None), "name", "") for source in sources if source)
    return not {"STRIDE", "STORAGE_OFFSET"}.isdisjoint(names)


def symbols_named(name: str, shapes: Any) -> set[Any]:
    """Export's errors call a size by its source, or by its `Dim`."""
    dims = shapes.source_name_to_debug_name
    return {
        symbol
        for symbol, sources in shapes.var_to_sources.items()
        if any(name in (source.name, dims.get(source.name)) for source in sources)
    }


def limits_of_symbol(symbol: Any, shapes: Any) -> tuple[float, float]:
    """The least and the greatest value that the trace so far allows a size."""
    limits = shapes.var_to_range[symbol]
    return max(float(limits.lower), 0), float(limits.upper)


def replaced_symbols(shapes: Any) -> set[Any]:
    """Those for which the trace has put in what they were found to equal."""
    return set(shapes.replacements)


def examples_of_symbols(shapes: Any) -> dict[Any, Any]:
    """What each symbol is for the example inputs. Asking with `int` would fix it."""
    return dict(shapes.backed_var_to_val)


# Exported programs

_FAKE_KERNELS = tuple(
    os.path.join(os.path.dirname(torch.__file__), name)
    for name in ("_decomp", "_meta_registrations", "_ops", "_prims", "_refs", "_subclasses")
)


def shapes_of(program: ExportedProgram) -> Any:
    """Its `ShapeEnv`, if it has dynamic sizes."""
    return _get_shape_env_from_gm(program.graph_module)


def recorded_guards(program: ExportedProgram) -> list[tuple[Any, Any, bool]] | None:
    """Each guard, its file and line, and whether an op's fake kernel asked. None for a file."""
    shapes = shapes_of(program)
    if shapes is None or not any(shapes.var_to_sources.values()):
        return None  # What guards it has are from loading it.
    frames = [guard.sloc.framework_loc for guard in shapes.guards]
    places = [(x.filename, x.lineno) if hasattr(x, "filename") else None for x in frames]
    return [
        (guard.expr, place, place is not None and place[0].startswith(_FAKE_KERNELS))
        for guard, place in zip(shapes.guards, places)
    ]


def guards_as_text(program: ExportedProgram) -> list[str]:
    """Python expressions: all that a `.pt2` file keeps of the branches that were taken."""
    return list(program._guards_code)


def set_guards_as_text(program: ExportedProgram, guards: list[str]) -> None:
    """Replaces the guards. A retrace fails on those that name the elements of `*args`."""
    program._guards_code = guards


def without_effect_tokens(program: ExportedProgram) -> ExportedProgram:
    """Decomposing wraps each op that has an effect in another, which hides its name."""
    return _remove_effect_tokens(program)


# What torch would keep for ever of each export


def untrack_examples(program: ExportedProgram) -> None:
    """Drops export's list of fake inputs. It forms a cycle through C++, which is never freed."""
    if shapes := shapes_of(program):
        shapes.tracked_fakes = []


@contextmanager
def leaving_nothing_behind() -> Iterator[None]:
    # These memos are global, and hold each `ShapeEnv` that they have seen.
    for method in vars(ShapeEnv).values():
        if hasattr(method, "cache_clear"):
            method.cache_clear()
    sources = _loader.eval_cache  # for tracebacks through graphs, which the user never runs
    earlier = len(sources)
    try:
        yield
    finally:
        for name in list(islice(sources, earlier, None)):
            del sources[name]
            linecache.cache.pop(name, None)


# The back end for `torch.compile`. Its imports are slow, so each waits until it is needed.


def aot_autograd(
    module: torch.nn.Module, examples: Any, compile_forward: Any, compile_backward: Any
) -> Any:
    """Removes writes and aliases from a graph, and splits it into a forward and a backward one.

    `compile_forward` gets the graph, its fake inputs, AOTAutograd's facts about its inputs and
    outputs, and whether it has gradients. Random ops are kept even if their results are unused.
    """
    from torch._functorch import config
    from torch._functorch.aot_autograd import aot_module_simplified
    from torch._guards import TracingContext
    from torch._inductor import config as inductor_config

    def boxed(function: Any) -> Any:
        def run(inputs: list[Any]) -> Any:
            return function(*inputs)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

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
            bw_compiler=lambda graph, _: boxed(compile_backward(graph)),
            keep_inference_input_mutations=True,
        )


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
    """AOTAutograd would apply a table to the backward pass too, and so slow it in eager."""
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


def without_dispatch_modes() -> Any:
    """AOTAutograd watches a graph's first call through one, under which export fails."""
    return _disable_current_modes()


def is_module_state(x: Any) -> bool:
    """Dynamo passes buffers as arguments, and marks them."""
    return isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type")


def base_of(x: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd takes a view to be of."""
    return x if x._base is None else x._base


def version_of(x: torch.Tensor) -> int:
    """Counts the writes to it, for autograd to notice them."""
    return 0 if x.is_inference() else x._version


def backward_retains_graph() -> bool:
    """Whether the backward pass in progress may be followed by another."""
    return torch._C._autograd._get_current_graph_task_keep_graph()
