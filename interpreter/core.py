"""The interpreter's state. It runs many iterations of a parallel loop at once.

A scalar or a vector is an array of shape (rows, lanes). Each row is one iteration, and each lane is
one element of a vector. An axis along which the value does not vary has size 1, and is broadcast.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xdsl.dialects.builtin import ModuleOp, ShapedType, VectorType
from xdsl.ir import Block, Operation, SSAValue

from torchloom.base.errors import CompileError, TorchloomError
from torchloom.dialects.locations import op_diagnostic
from torchloom.shape_lib.registry import Registry

Array = NDArray[Any]

executes = Registry()
"""Each entry takes the frame, the op and its operands, and gives its result or a list of them."""


class InterpreterError(TorchloomError):
    """The IR did something undefined, such as reading outside a buffer."""

    def __init__(self, op: Operation, message: str) -> None:
        super().__init__(str(op_diagnostic(op, message)))


@dataclass(frozen=True)
class Shaped:
    """A tensor or a memref. A buffer made within a parallel loop has a `base` for each row."""

    data: Array
    base: Array | None = None
    size: int = 0


class Frame:
    """The values of one region.

    `origin` maps each row to the row of the parent that it comes from.
    """

    def __init__(
        self,
        interpreter: "Interpreter",
        rows: int,
        parent: "Frame | None" = None,
        origin: Array | None = None,
    ) -> None:
        self.interpreter, self.rows, self.parent, self.origin = interpreter, rows, parent, origin
        self.values: dict[Any, Any] = {}

    def child(self, origin: Array) -> "Frame":
        return Frame(self.interpreter, len(origin), self, origin)

    def __getitem__(self, key: Any) -> Any:
        if (value := self.values.get(key)) is None:
            assert self.parent is not None
            value = self.values[key] = self.select_rows(self.parent[key])
        return value

    def select_rows(self, value: Any) -> Any:
        if isinstance(value, Shaped):
            return (
                value if value.base is None else replace(value, base=self.select_rows(value.base))
            )
        return value if len(value) == 1 else value.take(self.origin, axis=0)

    def run(self, block: Block, arguments: Sequence[Any] = ()) -> list[Any]:
        """Executes a block, and gives the operands of its terminator."""
        values = self.values
        values.update(zip(block.args, arguments))
        steps, results = self.interpreter.steps(block)
        for execute, op, operands, outputs in steps:
            result = execute(self, op, *[self[x] for x in operands])
            values.update(zip(outputs, result if isinstance(result, list) else (result,)))
        return [self[x] for x in results]


Step = tuple[Callable[..., Any], Operation, tuple[SSAValue, ...], tuple[SSAValue, ...]]


def _handler(op: Operation) -> Callable[..., Any]:
    if op.name not in executes:
        raise CompileError(op_diagnostic(op, "is not supported by the interpreter"))
    return executes[op.name]


def _is_shaped(x: SSAValue) -> bool:
    return isinstance(x.type, ShapedType) and not isinstance(x.type, VectorType)


class Interpreter:
    """Runs the blocks and the ops of a module. Arguments and results are NumPy arrays."""

    def __init__(self, module: ModuleOp) -> None:
        named = ((op.properties.get("sym_name"), op) for op in module.ops)
        self.symbols: dict[str, Any] = {getattr(name, "data", ""): op for name, op in named}
        self.prepared: dict[int | str, Array] = {}  # by position, or by the name of a global
        self._steps: dict[Block, tuple[list[Step], tuple[SSAValue, ...]]] = {}

    def steps(self, block: Block) -> tuple[list[Step], tuple[SSAValue, ...]]:
        if block not in self._steps:
            *body, terminator = block.ops
            steps: list[Step] = [
                (_handler(op), op, tuple(op.operands), tuple(op.results)) for op in body
            ]
            self._steps[block] = steps, tuple(terminator.operands)
        return self._steps[block]

    def call(self, body: Block, arguments: Sequence[Array]) -> list[Array]:
        with np.errstate(all="ignore"):
            return _unwrap(self._frame(dict(zip(body.args, arguments))).run(body))

    def evaluate(self, op: Operation, known: Mapping[SSAValue, Array]) -> list[Array]:
        frame = self._frame(known)
        with np.errstate(all="ignore"):
            result = _handler(op)(frame, op, *(frame[x] for x in op.operands))
        return _unwrap(result if isinstance(result, list) else [result])

    def _frame(self, known: Mapping[SSAValue, Array]) -> Frame:
        frame = Frame(self, 1)
        frame.values = {
            x: Shaped(a) if _is_shaped(x) else a.reshape(1, -1) for x, a in known.items()
        }
        return frame


def _unwrap(values: Sequence[Any]) -> list[Array]:
    return [value.data if isinstance(value, Shaped) else value for value in values]


def check_bounds(op: Operation, index: Array, size: int, length: int = 1) -> None:
    """`length` elements from each index must lie within `size`."""
    if index.size and ((low := index.min()) < 0 or index.max() + length > size):
        culprit = low if low < 0 else index.max() + length - 1
        raise InterpreterError(op, f"accesses element {culprit} of {size}")
