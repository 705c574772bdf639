"""Turns `torch.symbolic_int` and `torch.bind_symbolic_shape` into checks of sizes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from torchloom.dialects.functions import functions, nested_ops
from torchloom.dialects.indexing import apply_map
from torchloom.dialects.locations import blaming
from torchloom.dialects.torch_ops import BindShapeOp, SymbolicIntOp, TorchOp
from torchloom.passes.tracer import Tracer
from torchloom.shape_lib.meta import require
from torchloom.shape_lib.symbolic import (
    Dim,
    Symbol,
    Truth,
    equal,
    split_multiple,
    substitute,
    symbols_of,
)

_UNLIMITED = 2**62  # Export writes infinity as the largest integer, or nearly so.


@dataclass(frozen=True)
class CheckSymbolicShapes(ModulePass):
    """Replaces torch-mlir's symbolic-shape ops by assertions of their ranges and equalities."""

    name = "torch-check-symbolic-shapes"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for function in functions(module):
            if any(isinstance(op, SymbolicIntOp | BindShapeOp) for op in nested_ops(function)):
                _Checker(function).run()


class _Claim(NamedTuple):
    """A statement that a tensor's `size` equals `form`, an expression of the declared symbols."""

    size: Dim
    form: Dim


class _Checker(Tracer):
    def __init__(self, function: FuncOp) -> None:
        super().__init__(function)
        self.symbols: dict[SSAValue, Symbol] = {}
        self.limits: dict[Symbol, tuple[int, int]] = {}
        self.solved: dict[Symbol, Dim] = {}
        self.pending: list[_Claim] = []
        self.checked: set[Truth] = {True}

    def run(self) -> None:
        for op in self.walk(self.function.body.block):
            if isinstance(op, SymbolicIntOp):
                name, low, high = op.attribute_arguments()
                self.symbols[op.results[0]] = symbol = Symbol(name, low=None)
                self.limits[symbol] = low, high
            elif isinstance(op, BindShapeOp):
                with blaming(op):
                    self._bind(op)
            elif isinstance(op, TorchOp):
                self.keep(op)
        for op in reversed(nested_ops(self.function)):
            if isinstance(op, SymbolicIntOp | BindShapeOp):
                Rewriter.erase_op(op)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """A check within a branch may not run, so it proves nothing after the branch."""
        before = dict(self.solved), list(self.pending), set(self.checked)
        with super().scope():
            yield
        self.solved, self.pending, self.checked = before

    def _bind(self, op: BindShapeOp) -> None:
        tensor, *symbols = op.operands
        forms = apply_map(op.sizes.results, (), [self.symbols[x] for x in symbols])
        if (shape := self.known[tensor].shape) is not None:
            require(len(forms) == len(shape), f"needs {len(shape)} sizes, but has {len(forms)}")
            self.pending += map(_Claim, shape, forms)
        # A claim such as `s0 + s1` waits until others have settled all of its symbols but one.
        while claim := next(filter(self._settles, self.pending), None):
            self.pending.remove(claim)
            size, expected = claim.size, substitute(claim.form, self.solved)
            is_own = symbols_of(size) <= symbols_of(expected)
            rule = f"have the form {claim.form}" if is_own else f"equal {expected}"
            self._check(equal(size, expected), f"{size} must {rule}")

    def _settles(self, claim: _Claim) -> bool:
        """Whether all symbols of `claim` are known. If just one is not, this solves for it."""
        form = substitute(claim.form, self.solved)
        if len(unknown := symbols_of(form) & self.limits.keys()) != 1:
            return not unknown
        [symbol] = unknown
        scale, offset = split_multiple(form, symbol)
        if not isinstance(scale, int) or scale <= 0 or symbol in symbols_of(offset):
            return False
        self.solved[symbol] = (claim.size - offset) // scale
        size, (low, high) = claim.size, self.limits[symbol]
        least, most = low * scale + offset, high * scale + offset
        self._check(low < -_UNLIMITED or size >= least, f"{size} must be at least {least}")
        self._check(high > _UNLIMITED or size <= most, f"{size} must be at most {most}")
        return True

    def _check(self, condition: Truth, message: str) -> None:
        if condition not in self.checked:
            self.checked.add(condition)
            require(condition is not False, message)
            self.builder.check(condition, message)
