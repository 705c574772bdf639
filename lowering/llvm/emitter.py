"""Emits a function of loops as LLVM IR. How a threaded loop runs is left to `cpu` and `grid`.

Every function takes the frame (`runtime/abi.py`) first. One that fails sets the frame's status and
returns, and so does its caller.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from xdsl.dialects import func, memref, scf
from xdsl.ir import Block, Operation, Region, SSAValue

from torchloom.base.errors import CompileError
from torchloom.dialects.builtin_types import dtype_of, free_strides, lanes_of, sizes_of
from torchloom.dialects.control import Loop
from torchloom.dialects.locations import assertion_message, blaming, op_diagnostic
from torchloom.dialects.loom import THREADED
from torchloom.lowering.llvm.instructions import Writer, emits
from torchloom.lowering.llvm.module import ModuleEmitter
from torchloom.lowering.llvm.unrolling import constant_of, unrolled_size
from torchloom.lowering.llvm.writer import (
    I1,
    I32,
    I64,
    LIKELY,
    POINTER,
    VOID,
    Operand,
    Type,
    literal,
    llvm_type,
)
from torchloom.runtime import abi

FRAME = Operand(POINTER, "%frame")


def parameter_list(operands: Sequence[Operand]) -> str:
    # Buffers that a function gets under different names never overlap, unless it only reads them.
    return ", ".join(f"ptr noalias {x.text}" if x.type == POINTER else str(x) for x in operands)


def _is_carried(x: SSAValue) -> bool:
    """Whether a loop's next iteration may get `x`, also by way of a branch."""
    yields = (use for use in x.uses if isinstance(use.operation, scf.YieldOp))
    ends = ((use.operation.parent_op(), use.index) for use in yields)
    return any(isinstance(op, Loop) or (op and _is_carried(op.results[n])) for op, n in ends)


class FunctionEmitter:
    def __init__(self, module: ModuleEmitter) -> None:
        self.module, self.w = module, Writer(module.declarations, module.target)
        self.values: dict[SSAValue, Operand] = {}
        self.free_slots: list[int] = []
        self.name, self.calls = f"@{abi.ENTRY}", 0

    @property
    def _is_entry(self) -> bool:
        return self.name == f"@{abi.ENTRY}"

    def entry(self, function: func.FuncOp) -> None:
        for x in function.args:
            self.values[x] = self._word(self.module.slots[x], POINTER)
        self._block(function.body.block)
        self._finish(f"void {self.name}({FRAME}) #0")

    def preparation(self, function: func.FuncOp) -> None:
        raise CompileError(op_diagnostic(function, "can be prepared only for a CPU"))

    def callee(self, name: str, body: Block) -> None:
        self.name, linkage = f'@"{name}"', "external" if self.module.in_parts else "internal"
        self.values = {x: Operand(llvm_type(x.type), f"%a{x.index}") for x in body.args}
        parameters = parameter_list(list(self.values.values()))
        self._block(body)
        self._finish(
            f"{linkage} void {self.name}({FRAME}{', ' * bool(parameters)}{parameters}) noinline #0"
        )

    def _finish(self, header: str) -> None:
        self.w.do("ret void")
        self.module.definitions.append(self.w.definition(header))

    def _block(self, block: Block) -> list[Operand]:
        *body, terminator = block.ops
        for op in body:
            operands = [self.values[x] for x in op.operands]
            if method := getattr(self, "_" + op.name.replace(".", "_"), None):
                results: Any = method(op, *operands) or []
            elif op.name in emits and not op.regions:
                try:
                    results = [emits[op.name](self.w, op, *operands)]
                except CompileError:
                    with blaming(op):
                        raise
            else:
                raise CompileError(op_diagnostic(op, "is not supported in loops"))
            self.values.update(zip(op.results, results))
        return [self.values[x] for x in terminator.operands]

    # The frame

    def _word(self, index: int, type_: Type = I64) -> Operand:
        return self.w.let(type_, f"load {type_}, {self.w.offset(FRAME, 'i64', index)}")

    def _set_word(self, index: int, value: Operand) -> None:
        self.w.do(f"store atomic {value}, {self.w.offset(FRAME, 'i64', index)} monotonic, align 8")

    def _fail_if(self, condition: Operand, status: int | None) -> None:
        with self.w.rarely(condition):
            if status is not None:
                self._set_word(abi.STATUS, literal(I64, status))
            self.w.do("ret void")

    def _cf_assert(self, op: Any, holds: Operand) -> None:
        self.module.messages.append(assertion_message(op))
        self._fail_if(self.w.binary("xor", holds, 1), len(self.module.messages))

    def _func_call(self, op: func.CallOp, *arguments: Operand) -> None:
        if (name := self.module.names.get(op.callee.string_value())) is None:
            raise CompileError(op_diagnostic(op, "must call a function without results"))
        if self._is_entry:
            with self.w.rarely(self.w.binary("icmp ne", self._word(abi.WATCH), 0)):
                serial = self.w.binary("add", self._word(self.module.watched), abi.MOST_CALLS)
                self._set_word(self.module.watched, serial)
                event = self.w.binary("add", serial, self.calls)
                self.w.call(VOID, self._word(abi.WATCH, POINTER).text, event)
            self.calls += 1
        if self.module.in_parts:
            self.w.external(VOID, f'"{name}"', FRAME, *arguments)
        else:
            self.w.call(VOID, f'@"{name}"', FRAME, *arguments)
        self._fail_if(self.w.binary("icmp ne", self._word(abi.STATUS), 0), None)

    # Buffers

    def _sizes(self, op: Operation) -> list[Operand]:
        dynamic = (self.values[x] for x in op.operands)
        return [
            next(dynamic) if n is None else literal(I64, n) for n in sizes_of(op.results[0].type)
        ]

    def _bytes(self, op: Operation) -> Operand:
        def multiply(a: Operand, b: Operand) -> Operand:
            # Saturates, so that an absurd size is refused and does not wrap around.
            return self.w.intrinsic("smul.fix.sat", a, b, literal(Type("i32"), 0))

        return reduce(multiply, self._sizes(op), literal(I64, dtype_of(op.results[0].type).size))

    def _reserve(self, slot: int, size: Operand, sizes: Sequence[Operand] = ()) -> Operand:
        w, places = self.w, range(slot + abi.SIZES, slot + abi.SIZES + len(sizes))
        is_unfit = w.binary("icmp sgt", size, self._word(slot + abi.CAPACITY))
        for place, own in zip(places, sizes):
            is_unfit = w.binary("or", is_unfit, w.binary("icmp ne", own, self._word(place)))
        with w.rarely(is_unfit):
            for place, own in zip(places, sizes):
                self._set_word(place, own)
            self._request(abi.GROW, literal(I64, slot), size)
        return self._word(slot + abi.ADDRESS, POINTER)

    def _reserve_in_turn(self, size: Operand) -> Operand:
        """Two buffers alternate, because an iteration reads the last one's while it writes."""
        turn = self.module.new_word()
        self._set_word(turn, is_odd := self.w.binary("xor", self._word(turn), 1))
        odd, even = (partial(self._reserve, self.module.new_buffer(), size) for _ in range(2))
        test = self.w.binary("icmp ne", is_odd, 0)
        return self._either(test, lambda: [odd()], lambda: [even()])[0]

    def _request(self, kind: int, *arguments: Operand) -> None:
        for n, word in enumerate((literal(I64, kind), *arguments)):
            self._set_word(abi.REQUEST + n, word)
        succeeded = self.w.call(I1, self._word(abi.CALL_BACK, POINTER).text, FRAME)
        self._fail_if(self.w.binary("xor", succeeded, 1), abi.REFUSED)

    def _memref_alloc(self, op: Operation, *sizes: Operand) -> list[Operand]:
        slots, [x] = self.module.slots, op.results
        if x in self.values:  # scratch, placed by the threaded loop around it
            return [self.values[x]]
        if x in slots:  # a result
            return [self._reserve(slots[x], self._bytes(op), self._sizes(op))]
        if _is_carried(x):
            return [self._reserve_in_turn(self._bytes(op))]
        slots[x] = self.free_slots.pop() if self.free_slots else self.module.new_buffer()
        return [self._reserve(slots[x], self._bytes(op))]

    def _memref_dealloc(self, op: Operation, buffer: Operand) -> None:
        self.free_slots.append(self.module.slots[op.operands[0]])

    def _memref_get_global(self, op: memref.GetGlobalOp) -> list[Operand]:
        if (slot := self.module.globals.get(op.name_.string_value())) is None:
            raise CompileError(op_diagnostic(op, "must name a constant"))
        return [self._word(slot, POINTER)]

    def _memref_dim(self, op: Operation, *operands: Operand) -> list[Operand]:
        source, axis = op.operands[0], constant_of(op.operands[1])
        if source not in self.module.entry.args or axis not in range(len(sizes_of(source.type))):
            raise CompileError(op_diagnostic(op, "must name an axis of an argument"))
        return [self._word(self.module.slots[source] + abi.SIZES + (axis or 0))]

    def _memref_extract_strided_metadata(self, op: Operation, base: Operand) -> list[Operand]:
        if (source := op.operands[0]) not in self.module.entry.args:
            raise CompileError(op_diagnostic(op, "must be of an argument"))
        static, first = sizes_of(source.type), self.module.slots[source] + abi.SIZES
        sizes = [
            self._word(first + n) if s is None else literal(I64, s) for n, s in enumerate(static)
        ]
        strides: list[Operand] = []
        stride = literal(I64, 1)
        for axis in reversed(range(len(sizes))):
            if axis < free_strides(source.type):
                stride = self.w.binary("add", stride, self._word(first + len(sizes) + axis))
            strides.insert(0, stride)
            stride = self.w.binary("mul", stride, sizes[axis])
        return [base, literal(I64, 0), *sizes, *strides]

    # Control flow

    def _scf_if(self, op: scf.IfOp, condition: Operand) -> list[Operand]:
        def side(region: Region) -> list[Operand]:
            return self._block(region.block) if region.blocks else []

        return self._either(condition, *(partial(side, region) for region in op.regions))

    def _either(self, condition: Operand, *builds: Callable[[], list[Operand]]) -> list[Operand]:
        w, sides = self.w, []
        labels, end = [self.w.fresh("then"), self.w.fresh("else")], self.w.fresh("end")
        w.do(f"br {condition}, label %{labels[0]}, label %{labels[1]}")
        for label, build in zip(labels, builds):
            w.start(label)
            sides.append([(x, w.block) for x in build()])
            w.do(f"br label %{end}")
        w.start(end)
        return [
            w.let(a.type, f"phi {a.type} [{a.text}, %{p}], [{b.text}, %{q}]")
            for (a, p), (b, q) in zip(*sides)
        ]

    def _scf_for(
        self, op: Operation, low: Operand, high: Operand, step: Operand, *initial: Operand
    ) -> list[Operand]:
        w, body = self.w, op.regions[0].block
        head, inside, end = w.fresh("head"), w.fresh("body"), w.fresh("end")
        carried, close = self._loop_head(head, [low, *initial])
        self.values.update(zip(body.args, carried))
        # LLVM takes the deepest loop to be the hottest, and would spill sums to keep its constants.
        weights = f", !prof {LIKELY}" if self._fills_registers(op) else ""
        w.do(f"br {w.binary('icmp slt', carried[0], high)}, label %{inside}, label %{end}{weights}")
        w.start(inside)
        if any(isinstance(inner, func.CallOp) for inner in body.ops):
            self._poll()
        results = self._block(body)
        close([w.binary("add nsw", carried[0], step), *results])
        hint = "full" if unrolled_size(op) else None if self._llvm_unrolls(op) else "disable"
        w.do(f"br label %{head}" + (f", !llvm.loop {self.module.loop_hint(hint)}" if hint else ""))
        w.start(end)
        return carried[1:]

    def _scf_while(self, op: scf.WhileOp, *initial: Operand) -> list[Operand]:
        w, (before, after) = self.w, (region.block for region in op.regions)
        head, inside, end = w.fresh("head"), w.fresh("body"), w.fresh("end")
        carried, close = self._loop_head(head, initial)
        self.values.update(zip(before.args, carried))
        goes_on, *results = self._block(before)
        w.do(f"br {goes_on}, label %{inside}, label %{end}")
        w.start(inside)
        self._poll()
        self.values.update(zip(after.args, results))
        close(self._block(after))
        w.do(f"br label %{head}")
        w.start(end)
        return results

    def _loop_head(
        self, label: str, initial: Sequence[Operand]
    ) -> tuple[list[Operand], Callable[[Sequence[Operand]], None]]:
        """The values that a loop carries, and a function that takes their next ones."""
        w, before = self.w, self.w.block
        w.do(f"br label %{label}")
        w.start(label)
        carried = [Operand(x.type, w.fresh()) for x in initial]

        def close(following: Sequence[Operand]) -> None:
            phis = w.lines.index(f"{label}:", start) + 1
            w.lines[phis:phis] = [
                f"  {x.text} = phi {x.type} [{first.text}, %{before}], [{then.text}, %{w.block}]"
                for x, first, then in zip(carried, initial, following)
            ]

        start = len(w.lines) - 1
        return carried, close

    def _poll(self) -> None:
        """Calls back about 15 times a second, so that Ctrl-C can end a loop over kernels."""
        if not self._is_entry:
            return
        w, last = self.w, self.module.new_word()
        w.external(I32, "clock_gettime", literal(I32, 0), time := w.stack_memory(Type("[2 x i64]")))
        seconds, nanoseconds = (w.let(I64, f"load i64, {w.offset(time, 'i64', n)}") for n in (0, 1))
        tick = w.binary("add", w.binary("shl", seconds, 4), w.binary("lshr", nanoseconds, 26))
        with w.rarely(w.binary("icmp ne", tick, self._word(last))):
            self._set_word(last, tick)
            self._request(abi.POLL)

    def _fills_registers(self, loop: Operation) -> bool:
        """Whether the loop carries values in at least half of the vector registers."""
        size = sum(lanes_of(x.type) * dtype_of(x.type).size for x in loop.results)
        return 2 * size >= self.module.target.registers * self.module.target.vector_bytes

    def _llvm_unrolls(self, loop: Operation) -> bool:
        return False

    def _scf_parallel(self, op: Operation, *bounds: Operand) -> None:
        if len(bounds) != 3 or op.results:
            raise CompileError(op_diagnostic(op, "must have one variable and no reductions"))
        if THREADED not in op.attributes:
            self._scf_for(op, *bounds)
        elif [constant_of(x) for x in op.operands[::2]] != [0, 1]:
            raise CompileError(op_diagnostic(op, "must count from 0 by 1 to be threaded"))
        else:
            self._launch(op, bounds[1])

    def _launch(self, op: Operation, count: Operand) -> None:
        raise NotImplementedError
