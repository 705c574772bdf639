"""Merges the functions of two traces into one, which computes the first if a condition holds.

Only what differs goes into a `prim.If`, so that a network before or after a branch is there once:

- An op that both have, on the same operands, runs before the branch.
- Two ops that are alike become one, whose operands a `prim.If` chooses.
- Every other op, and so every check of just one trace, runs only on its own side.
"""

from collections.abc import Hashable, Iterable, Sequence
from difflib import SequenceMatcher

from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.rewriter import Rewriter

from torchloom.dialects import torch_types as types
from torchloom.dialects.dataflow import release_data
from torchloom.dialects.torch_builder import TorchBuilder
from torchloom.dialects.torch_control import IfOp, IfYieldOp
from torchloom.dialects.torch_ops import ConstantOp, LiteralOp
from torchloom.dialects.torch_values import any_value_of, type_of
from torchloom.frontend.pytorch.importer.units import Unit, take_units
from torchloom.shape_lib.control import either
from torchloom.shape_lib.meta import TensorMeta

Pair = tuple[SSAValue, SSAValue]


def are_same_kind(a: Attribute, b: Attribute) -> bool:
    """Whether the types differ at most in sizes."""
    return _kind(a) == _kind(b)


def _kind(type_: Attribute) -> Hashable:
    if isinstance(type_, types.ValueTensorType):
        return len(type_.data.sizes or ()), type_.data.dtype
    return type_


def _joined(a: Attribute, b: Attribute) -> Attribute:
    return a if a == b else type_of(either(any_value_of(a), any_value_of(b)))


def _may_share_ops(a: Attribute, b: Attribute) -> bool:
    """An op keeps its meaning and its speed if a size stays static, or is dynamic anyway.

    That excludes a size of 1, which broadcasts only if it is static.
    """
    if not (isinstance(a, types.ValueTensorType) and isinstance(b, types.ValueTensorType)):
        return a == b
    sizes = zip(a.data.sizes or (), b.data.sizes or ())
    return are_same_kind(a, b) and all(
        m == n or (None in (m, n) and 1 not in (m, n)) for m, n in sizes
    )


def _erase(unit: Unit, replacements: Sequence[SSAValue]) -> None:
    for old, new in zip(unit.results, replacements, strict=True):
        old.replace_all_uses_with(new)
    for op in reversed(unit.ops):
        release_data(op)
        op.erase(safe_erase=False)


def merge(ours: Block, theirs: Block, condition: SSAValue, early: Iterable[SSAValue]) -> list[IfOp]:
    """Puts both into `ours`, and gives the new branches. Their results must be of the same kinds.

    The `early` values of ours are computed whichever side is taken. They include the `condition`.
    """
    for old, new in zip(theirs.args, ours.args, strict=True):
        old.replace_all_uses_with(new)
    return _Merger(ours, condition).run(take_units(ours), take_units(theirs), set(early))


class _Merger:
    def __init__(self, block: Block, condition: SSAValue) -> None:
        self._block, self._condition = block, condition
        self._b = TorchBuilder(block.add_op)
        self._branches: list[IfOp] = []
        self._constants: set[SSAValue] = set()  # what is computed from literals alone
        self._waiting: tuple[list[Unit], list[Unit]] = [], []  # for the next `prim.If`, by side
        self._wanted: list[Pair] = []  # the operands in which two alike ops differ
        self._chosen: dict[Pair, SSAValue] = {}
        self._later: dict[SSAValue, SSAValue] = {}  # where a later op finds a value of its side
        self._readers: dict[SSAValue, set[Unit]] = {}

    def run(self, ours: list[Unit], theirs: list[Unit], early: set[SSAValue]) -> list[IfOp]:
        ends = ours.pop(), theirs.pop()
        ours, theirs = self._without_shared(ours, theirs, early)
        pairs = [*self._alike(ours, theirs), ends]
        paired = {unit for pair in pairs for unit in pair}
        twins = {y: x for a, b in pairs for x, y in zip(a.results, b.results)}
        for a, b in pairs:
            operands = zip(a.operands, b.operands)
            self._wanted += [(x, y) for x, y in operands if x is not twins.get(y, y)]
        for unit in (unit for unit in (*ours, *theirs) if unit not in paired):
            for x in unit.operands:
                self._readers.setdefault(x, set()).add(unit)
        remaining = iter(ours), iter(theirs)
        for pair in pairs:
            for waiting, units, stop in zip(self._waiting, remaining, pair):
                waiting += iter(lambda: next(units, stop), stop)
            if pair is ends and any(self._waiting):
                self._branch()
            self._add_pair(*pair, twins)
        return self._branches

    def _without_shared(
        self, ours: list[Unit], theirs: list[Unit], early: set[SSAValue]
    ) -> tuple[list[Unit], list[Unit]]:
        """Adds the ops that run before the branch, and gives the rest."""
        known: dict[Hashable, Unit] = {}
        own: tuple[list[Unit], list[Unit]] = [], []
        shared = set()
        for side, units in zip(own, (ours, theirs)):
            for unit in units:
                key = unit.structure, *unit.operands, *(x.type for x in unit.results)
                is_early = not early.isdisjoint(unit.results)
                if (first := known.setdefault(key, unit)) is not unit and not is_early:
                    shared |= {first} if units is theirs else set()
                    _erase(unit, first.results)
                    continue
                side.append(unit)
                if self._constants.issuperset(unit.operands):
                    self._constants.update(unit.results)
        shared.intersection_update(own[0])
        for unit in reversed(own[0]):
            if unit in shared or not early.isdisjoint(unit.results):
                shared.add(unit)
                early.update(unit.operands)
        literals = [x for side in own for x in side if isinstance(x.last, ConstantOp | LiteralOp)]
        for unit in dict.fromkeys([*literals, *(x for x in own[0] if x in shared)]):
            self._block.add_ops(unit.ops)
        shared.update(literals)
        return [x for x in own[0] if x not in shared], [x for x in own[1] if x not in shared]

    def _alike(self, ours: list[Unit], theirs: list[Unit]) -> Iterable[tuple[Unit, Unit]]:
        """Pairs in the order of both lists. Numbers are cheap, so they pair only among tensors."""

        def key(unit: Unit) -> Hashable:
            weights = (x for x in unit.operands if isinstance(x.owner, LiteralOp))
            return unit.structure, unit.last.location, *weights

        numbers: dict[Hashable, int] = {}
        keys = [[numbers.setdefault(key(x), len(numbers)) for x in side] for side in (ours, theirs)]
        matcher = SequenceMatcher(None, keys[0], keys[1], autojunk=False)
        twins: dict[SSAValue, SSAValue] = {}
        for i, j, count in matcher.get_matching_blocks():
            for a, b in zip(ours[i : i + count], theirs[j : j + count]):
                if self._fit(a, b, twins):
                    twins |= zip(b.results, a.results)
                    yield a, b

    def _fit(self, a: Unit, b: Unit, twins: dict[SSAValue, SSAValue]) -> bool:
        kinds = [(x.type, y.type) for x, y in zip(a.results, b.results)]
        if not all(x == y if a.last.regions else _may_share_ops(x, y) for x, y in kinds):
            return False
        differing = [(x, y) for x, y in zip(a.operands, b.operands) if x is not twins.get(y, y)]
        gives_tensors = any(isinstance(x, types.ValueTensorType) for x, _ in kinds)
        return not differing or (gives_tensors and all(self._may_choose(*x) for x in differing))

    def _may_choose(self, a: SSAValue, b: SSAValue) -> bool:
        """Weights must stay constant, and so must a number that says how an op works."""
        constants = [x.owner for x in (a, b) if x in self._constants]
        if not _may_share_ops(a.type, b.type) or len(constants) == 2:
            return False
        return all(
            isinstance(op, ConstantOp) and a.type == types.INT and op.attribute_arguments()[0] > 1
            for op in constants
        )

    def _add_pair(self, a: Unit, b: Unit, twins: dict[SSAValue, SSAValue]) -> None:
        operands = list(zip(a.operands, b.operands))
        if any(x is not twins.get(y, y) and (x, y) not in self._chosen for x, y in operands):
            self._branch()
        for (op, n), (x, y) in zip(a.reads, operands):
            op.operands[n] = self._chosen[x, y] if (x, y) in self._chosen else self._outside(x)
        self._block.add_ops(a.ops)
        for x, y in zip(a.results, b.results):
            self._later[x] = self._later[y] = _retyped(x, _joined(x.type, y.type), self._block)
        for op in reversed(b.ops):
            op.drop_all_references()

    def _outside(self, x: SSAValue) -> SSAValue:
        return self._later.get(x, x)

    def _branch(self) -> None:
        """Adds a `prim.If` with the waiting ops. It gives all that later ops need of them."""
        inner = [[x for unit in side for x in unit.results] for side in self._waiting]
        here = {x for side in inner for x in side}

        def is_ready(x: SSAValue) -> bool:
            owner = x.owner
            return x in here or x in self._later or isinstance(owner, Block) or bool(owner.parent)

        ready = [pair for pair in dict.fromkeys(self._wanted) if all(map(is_ready, pair))]
        self._wanted = [pair for pair in self._wanted if not all(map(is_ready, pair))]
        needed = {x for pair in self._wanted for x in pair}
        done = {unit for side in self._waiting for unit in side}
        given: list[Sequence[SSAValue | None]] = [*ready]
        for side, values in enumerate(inner):
            leaving = (x for x in values if x in needed or self._readers.get(x, done) - done)
            given += [(None, x) if side else (x, None) for x in leaving]
        kinds = [_joined(*(_type_given(x, pair) for x in pair)) for pair in given]
        regions = [Region(self._side(n, given, kinds)) for n in (0, 1)]
        branch = IfOp.create(operands=[self._condition], result_types=kinds, regions=regions)
        self._b.location = getattr(self._condition.owner, "location", self._b.location)
        self._branches.append(branch)
        for (x, y), result in zip(given, self._b.add(branch)):
            if x and y:
                self._chosen[x, y] = result
            elif only := x or y:
                self._later[only] = result

    def _side(
        self, side: int, given: Sequence[Sequence[SSAValue | None]], kinds: list[Attribute]
    ) -> Block:
        b, block = self._b, Block()
        with b.scope(block):
            for unit in self._waiting[side]:
                for op, n in unit.reads:
                    op.operands[n] = b.cast(self._outside(x := op.operands[n]), x.type)
                block.add_ops(unit.ops)
            values = (
                self._outside(own)
                if (own := pair[side])
                else self._nothing(_type_given(None, pair))
                for pair in given
            )
            b.add(IfYieldOp.create(operands=list(map(b.cast, values, kinds))))
        self._waiting[side].clear()
        return block

    def _nothing(self, type_: Attribute) -> SSAValue:
        """What a side gives for a value that only the other side will read."""
        if isinstance(like := any_value_of(type_), TensorMeta) and like.dtype:
            return self._b.empty(like.rank, like.dtype)
        return self._b.operand(False if type_ == types.BOOL else 0.0 if type_ == types.FLOAT else 0)


def _type_given(x: SSAValue | None, pair: Sequence[SSAValue | None]) -> Attribute:
    """The type of `x`. For None, that of an empty stand-in for the other of the pair."""
    if x is not None:
        return x.type
    [type_] = (y.type for y in pair if y is not None)
    if isinstance(like := any_value_of(type_), TensorMeta):
        return type_of(TensorMeta((0,) * like.rank, like.dtype))
    return type_


def _retyped(x: SSAValue, type_: Attribute, block: Block) -> SSAValue:
    """The result that takes the place of `x` in its op. Its readers still see `x` and its type."""
    op = x.owner
    assert isinstance(op, Operation)
    if x.type == type_:
        return x
    readers = list(x.uses)
    new = Rewriter.replace_value_with_new_type(x, type_)
    for use in readers:
        use.operation.operands[use.index] = x
    return new
