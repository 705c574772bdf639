"""Turns the nodes of an exported graph into ops of the torch dialect."""

import operator
from collections.abc import Container, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from xdsl.dialects.builtin import UnitAttr, UnknownLoc
from xdsl.ir import Attribute, Block, SSAValue

from torchloom.base.errors import CompileError, Diagnostic, errors_at
from torchloom.base.torch_control import COND, WHILE_LOOP
from torchloom.base.torch_internals import pytree, schema_of
from torchloom.base.torch_numbers import depends_on_data
from torchloom.dialects import torch_types as types
from torchloom.dialects.functions import order_attribute
from torchloom.dialects.locations import file_location
from torchloom.dialects.loom import UNFUSED
from torchloom.dialects.schemas import SCHEMAS
from torchloom.dialects.torch_builder import TorchBuilder, Traced
from torchloom.dialects.torch_ops import AssertOp, create_operator
from torchloom.dialects.torch_values import any_value_of, type_of
from torchloom.frontend.pytorch.capture.float_formulas import FloatFindings
from torchloom.frontend.pytorch.capture.recorded_sizes import RecordedSizes, is_ensured_by_an_op
from torchloom.frontend.pytorch.capture.tracing import TRAINING_ADVICE
from torchloom.frontend.pytorch.eager_build import is_unfused
from torchloom.frontend.pytorch.foreign_ops import OPS
from torchloom.frontend.pytorch.importer.choices import Side
from torchloom.frontend.pytorch.importer.complex_ops import on_parts
from torchloom.frontend.pytorch.importer.complex_pairs import Complex, real_ops
from torchloom.frontend.pytorch.importer.control_flow import cond, while_loop
from torchloom.frontend.pytorch.importer.default_dtype import computing_in, default_taken
from torchloom.frontend.pytorch.importer.floats import FloatImporter
from torchloom.frontend.pytorch.importer.folding import folded_nodes
from torchloom.frontend.pytorch.layouts import dense_order, memory_order
from torchloom.frontend.pytorch.operators import (
    ANSWER,
    BRANCHING,
    CHOSEN,
    IGNORED,
    RUN_TIME_FLOAT,
    SIZE_ARITHMETIC,
    is_random,
    op_name_of,
)
from torchloom.frontend.pytorch.terms import Place, Terms, source_line
from torchloom.runtime.arrays import torch_tensors
from torchloom.runtime.check_messages import ASSUMING, RECORDED_SIZE, REQUIRES
from torchloom.shape_lib import dtypes
from torchloom.shape_lib.indices import strides_of
from torchloom.shape_lib.meta import ShapeError, TensorMeta
from torchloom.shape_lib.numbers import truth
from torchloom.shape_lib.operands import scalar_dtype
from torchloom.shape_lib.symbolic import (
    Dim,
    NotConstantError,
    Real,
    Truth,
    all_of,
    any_of,
    product,
    symbols_of,
)

_ENUMS: dict[Any, int] = {
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}


def _dtype(dtype: torch.dtype, name: str = "a tensor") -> dtypes.DType:
    if (found := dtypes.BY_NAME.get(str(dtype).removeprefix("torch."))) is None:
        known = ", ".join(dtypes.BY_NAME)
        raise CompileError(f"{name} is {dtype}, which is not supported; these are: {known}")
    return found


def type_of_example(example: Any, name: str = "a tensor") -> Attribute:
    """For a complex tensor, the type of each part."""
    if isinstance(example, torch.Tensor):
        sizes = tuple(size if isinstance(size, int) else None for size in example.shape)
        return types.ValueTensorType(types.TensorInfo(sizes, _dtype(example.dtype.to_real(), name)))
    if isinstance(example, list | tuple):
        return types.ListType(types.ANY_TENSOR)
    if isinstance(example, bool | torch.SymBool):
        return types.BOOL
    if isinstance(example, int | torch.SymInt):
        return types.INT
    return types.NONE if example is None else types.FLOAT


def has_complex(example: Any) -> bool:
    return any(isinstance(x, torch.Tensor) and x.is_complex() for x in pytree.tree_leaves(example))


def _input_example(node: fx.Node) -> Any:
    return node.all_input_nodes[0].meta["val"]


def _is_from_data(x: Any) -> bool:
    number = x.meta.get("val") if isinstance(x, fx.Node) else x
    return isinstance(number, torch.SymInt | torch.SymFloat) and depends_on_data(number)


def _overload_for(target: str, args: Sequence[Any]) -> str:
    """Export passes Python numbers for tensors, where the torch dialect may have an overload."""
    other = SCHEMAS.get(target.replace(".Tensor", ".Scalar"))
    if other is None or len(other.parameters) != len(args):
        return target
    fits = (isinstance(x, Traced) == (p.type == "Tensor") for x, p in zip(args, other.parameters))
    return other.name if all(fits) else target


def _offset_within(source: torch.Tensor, storage_offset: Any) -> Any:
    """`as_strided`'s offset relative to its input's first element, since we keep no storage."""
    dense_order(source)
    if storage_offset is None:
        return None
    if not isinstance(start := source.storage_offset(), int):
        raise CompileError(
            "storage_offset cannot be given for a view that starts at a dynamic place"
        )
    return storage_offset - start


class NodeImporter:
    """`values` has what each node gives. `device` is where the program runs, once that is known."""

    def __init__(self, block: Block) -> None:
        self.b = TorchBuilder(block.add_op)
        self.values: dict[fx.Node, Any] = {}
        self.weights: dict[fx.Node, Any] = {}  # the tensors that placeholders stand for
        self.device: torch.device | None = None
        # the user's name for each argument, by export's name
        self.names: dict[str | None, str] = {}
        self.terms = Terms(self.names)
        self.recorded = RecordedSizes({})
        self.floats = FloatImporter(self.b, FloatFindings(), {})
        self.waiver: Truth = False  # under which the recorded sizes do not matter
        self.ranges_from_ops: dict[Any, Any] = {}
        self.answer_checks: dict[int, AssertOp] = {}
        self.sides: dict[fx.Node, Side] = {}  # Their `chosen` adds these nodes.

    def move_to(self, where: Place | None) -> None:
        self.b.location = file_location(*where) if where else UnknownLoc()

    def add(self, node: fx.Node) -> None:
        self.move_to(where := source_line(node))
        try:
            self.values[node] = self._node(node)
        except (CompileError, NotConstantError, ShapeError) as error:
            raise CompileError(Diagnostic(str(error), *where or ())) from None

    def known(self, ssa: SSAValue, name: str = "?") -> Any:
        """A tensor with its sizes, or a symbolic number, for the value in `ssa`."""
        return self.b.traced(any_value_of(ssa.type, name), ssa)

    def weight(self, tensor: Any, name: str) -> Any:
        if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
            raise CompileError(f"the model's {name} is a {type(tensor).__name__} without data")
        if tensor.is_complex():
            tensor = tensor.resolve_conj()
            return Complex(tensor.real, tensor.imag).map(lambda part: self.weight(part, name))
        _dtype(tensor.dtype, f"the model's {name}")
        if tensor.layout != torch.strided:
            raise CompileError(f"the model's {name} is {tensor.layout}; use .to_dense()")
        # Once NumPy has seen a tensor, its owner can never resize it.
        return self.known(self.b.literal(torch_tensors().to_numpy(tensor.clone())))

    def fold(self, graph: fx.Graph, weights: dict[fx.Node, Any]) -> Container[fx.Node]:
        """Gives values to the nodes that eager computes, and returns them. None is to be added."""
        self.weights |= weights
        for node, value in (folded := folded_nodes(graph, weights)).items():
            self.move_to(where := source_line(node))
            with errors_at(*where or ()):
                self.values[node] = None if value is None else self.weight(value, "constant")
        self.move_to(None)
        return folded

    def _convert(self, argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return self.values[argument]
        if isinstance(argument, list | tuple):
            return [self._convert(item) for item in argument]
        if isinstance(argument, torch.dtype):
            return _dtype(argument.to_real())
        if isinstance(argument, torch.layout | torch.memory_format):
            return _ENUMS.get(argument, -1)
        if isinstance(argument, torch.device):  # In the IR, "cpu" is wherever the program runs.
            return "cpu" if argument.type == getattr(self.device, "type", "") else str(argument)
        return argument

    def _node(self, node: fx.Node) -> Any:
        callee, target = node.target, op_name_of(node.target)
        if target == CHOSEN:
            return self._chosen(node)
        if not self.sides.keys().isdisjoint(node.all_input_nodes):
            if target == "sym_size.int":
                return self.recorded.size(node.meta["val"])
            if target in IGNORED:
                return None
        args = self._convert(node.args)
        if target == BRANCHING:
            return args[0]
        if node.op == "get_attr":
            return getattr(operator.attrgetter(target)(node.graph.owning_module), "graph", None)
        if node.op != "call_function" or target in IGNORED:
            return None
        if callee in (COND, WHILE_LOOP):
            return self._control_flow(node, args)
        if target in SCHEMAS and SCHEMAS[target].results and node.meta.get("val") is None:
            return None  # TorchScript asked for a size, and used it as a constant.
        if callee is operator.getitem:
            return args[0][args[1]]
        if callee is operator.truediv and _is_from_data(node.args[1]):  # Others have a guard.
            self.b.check(truth(args[1]), f"{REQUIRES}{self.terms.of(node.args[1])} != 0")
        if callee in SIZE_ARITHMETIC:
            return SIZE_ARITHMETIC[callee](*args)
        if target == RUN_TIME_FLOAT:
            return self.floats.operand(args[0])
        if target == ANSWER:
            condition = self.terms.of(node.args[0])
            self.answer_checks[args[1]] = self.b.check(args[0], ASSUMING + condition)
            return None
        if target in ("item", "_local_scalar_dense") and isinstance(args[0], Real):
            return args[0]
        if target == "sym_size.int":
            return args[0].dims[args[1]]
        if target == "sym_stride.int":
            return strides_of(args[0].dims, dense_order(_input_example(node)))[args[1]]
        if target == "sym_numel":
            return product(args[0].dims)
        if target == "sym_storage_offset" and all(
            (user.target, *user.args[1:]) == (operator.ge, 0) for user in node.users
        ):
            return 0  # Export checks the sign of a slice's offset, which cannot be wrong.
        if target == "_assert_scalar" and args[0] is True:
            return None
        if target == "_assert_scalar":
            # Its message has export's symbols.
            is_exports = args[1].startswith("Runtime assertion failed")
            message = REQUIRES + self.terms.of(node.args[0]) if is_exports else args[1]
            if is_exports and is_ensured_by_an_op(_input_example(node), self.ranges_from_ops):
                message = f"{RECORDED_SIZE}an op has {self.terms.of(node.args[0])}"
            self.b.check(args[0], message)
            return None
        if target == "_local_scalar_dense":
            callee, target = torch.ops.aten.item.default, "item"
        if target == "_neg_view":  # The imaginary part of a conjugate.
            callee, target = torch.ops.aten.neg.default, "neg"
        if target not in SCHEMAS and is_random(callee):
            raise CompileError(f"the model draws random numbers ({target}), {TRAINING_ADVICE}")
        if has_complex([x.meta.get("val") for x in (node, *node.all_input_nodes)]):
            return self._complex_call(node, callee, args)
        if target not in SCHEMAS:
            return self._unsupported(node, target)
        return self._call(node, callee, args)

    def _chosen(self, node: fx.Node) -> list[Any]:
        def side(number: int) -> Any:
            outer, location = self.recorded, self.b.location
            self.recorded = outer.for_side()
            for x in sorted(x for x, own in self.sides.items() if own == (node, number)):
                if x not in self.values:
                    self.add(x)
            self.recorded, self.b.location = outer, location
            return self._convert(node.args[1 + number])

        def sized(x: Traced, example: torch.Tensor) -> Any:
            """This checks the sizes that the model saw, and later ops then know them."""
            dims = [next(sizes) for _ in x.dims]
            [ssa] = self.b.call("expand", x, dims, False, results=[type_of_example(example)])
            return self.known(ssa)

        condition, sizes = self._convert(node.args[0]), iter(self._convert(node.args[3]))
        results = self.b.branch(condition, partial(side, 0), partial(side, 1))
        return list(map(sized, results, node.meta["val"]))

    def _control_flow(self, node: fx.Node, args: Sequence[Any]) -> list[Any]:
        given: Any = node.args[-1]  # Each graph takes these last.
        for graph in (x for x in args if isinstance(x, fx.Graph)):
            pairs = zip(reversed(graph.find_nodes(op="placeholder")), reversed(given))
            self.weights |= {own: self.weights[x] for own, x in pairs if x in self.weights}
        return (cond if node.target is COND else while_loop)(self.b, self._region, *args)

    def _region(self, graph: fx.Graph, arguments: Sequence[Any]) -> list[Any]:
        if has_complex([node.meta.get("val") for node in graph.output_node().all_input_nodes]):
            raise CompileError("a branch or a loop cannot give complex numbers")
        outer, location = self.recorded, self.b.location
        self.recorded = outer.for_region(graph)
        self.values.update(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        folded = self.fold(graph, {x: self.weights[x] for x in graph.nodes if x in self.weights})
        for node in graph.nodes:
            if node.op not in ("placeholder", "output") and node not in folded:
                self.add(node)
        self.recorded, self.b.location = outer, location
        return [self._convert(x) for x in pytree.tree_leaves(graph.output_node().args)]

    def _completed(self, node: fx.Node, callee: Any, args: list[Any]) -> list[Any]:
        omitted = schema_of(callee).arguments[len(args) :]
        return [*args, *(self._convert(node.kwargs.get(p.name, p.default_value)) for p in omitted)]

    def _complex_call(self, node: fx.Node, callee: Any, args: list[Any]) -> Any:
        target, [example, *_] = op_name_of(callee), pytree.tree_leaves([node.meta.get("val")])
        if not isinstance(example, torch.Tensor) or not schema_of(callee):
            raise CompileError(f"{target} is not supported on complex numbers")
        args, dtype = self._completed(node, callee, args), self._convert(example.dtype)
        part = pytree.tree_map(lambda x: any_value_of(type_of_example(x)), node.meta["val"])
        return on_parts(real_ops(self.b, part), target, args, dtype, example.is_complex())

    def _call(self, node: fx.Node, callee: Any, args: list[Any]) -> Any:
        args = self._completed(node, callee, args)
        target = _overload_for(op_name_of(callee), args)
        example: Any = node.meta.get("val")
        if (default := default_taken(target, args, example)) not in (None, torch.float32):
            target, args = computing_in(
                self._convert(default), real_ops(self.b, None), target, args
            )
        like = next((x for x in args if isinstance(x, Traced)), None)
        for n, parameter in enumerate(SCHEMAS[target].parameters):
            if parameter.type == "Tensor" and not isinstance(args[n], Traced):
                args[n] = self._number_as_tensor(args[n], like, example)
            elif parameter.type.endswith("[]") and not isinstance(args[n], list):
                args[n] = [args[n]]
        if target == "as_strided":
            args[3] = _offset_within(_input_example(node), args[3])
        if target == "split.Tensor":
            size = args[0].dims[args[2]]
            if symbols_of(size, args[1]):
                target, args[1] = "split_with_sizes", self._pieces(size, args[1], len(example))
        count = len(SCHEMAS[target].results)
        examples = example if count > 1 else [example] * count
        results = self.b.call(target, *args, results=[type_of_example(x) for x in examples])
        if OPS[target].depends_on_layout:
            order = memory_order(_input_example(node), only_dense=True)
            results[0].owner.attributes |= order_attribute(order)  # type: ignore[union-attr]
        if OPS[target].depends_on_build and is_unfused(target):
            results[0].owner.attributes[UNFUSED] = UnitAttr()  # type: ignore[union-attr]
        if SCHEMAS[target].results == ("Tensor[]",):
            results = self.b.unpack(results[0], [type_of_example(x) for x in example])
        values = [self.known(result) for result in results]
        self.values[node] = (
            values if isinstance(example, list | tuple) else next(iter(values), None)
        )
        for condition, message in self.recorded.doubts(node, target, args, self.values):
            self.b.check(any_of(condition, self.waiver), message)
        return self.values[node]

    def _pieces(self, size: Dim, length: Dim, count: int) -> list[Dim]:
        """The sizes of a dynamic `split`, which must give as many pieces as in the example."""
        last = size - length * (count - 1)
        message = f"{ASSUMING}{size} splits into {count} of {length}"
        self.b.check(all_of(last <= length, count == 1 or last > 0), message)
        return [*[length] * (count - 1), last]

    def _number_as_tensor(self, number: Any, like: Any, example: torch.Tensor) -> Any:
        """A tensor without dimensions that takes part in type promotion as the number would."""
        own, dtype = scalar_dtype(number), like.dtype if like else _dtype(example.dtype)
        if dtypes.KIND_ORDER[own.kind] > dtypes.KIND_ORDER[dtype.kind]:
            dtype = own
        elif like and like.rank:
            # Keep the number unrounded. In promotion, the other tensor's dtype wins.
            dtype = dtypes.FLOAT64 if own.is_float else own
        elif example.is_floating_point():
            dtype = _dtype(example.dtype)
        result = type_of(TensorMeta((), dtype))
        [ssa] = self.b.call("scalar_tensor", number, dtype, None, None, None, results=[result])
        return self.known(ssa)

    def _unsupported(self, node: fx.Node, target: str) -> Any:
        """Keeps the op by name, so that one error can list all that is missing."""
        example = node.meta.get("val")
        examples = example if isinstance(example, list | tuple) else [example]
        name = str(node.target).removesuffix(".default") if schema_of(node.target) else target
        inputs = [self.values[x] for x in node.all_input_nodes]
        operands = [x.ssa for x in inputs if isinstance(x, Traced)]
        op = create_operator(f"torch.{name}", operands, list(map(type_of_example, examples)))
        values = list(map(self.known, self.b.add(op)))
        return values if examples is example else values[0]
