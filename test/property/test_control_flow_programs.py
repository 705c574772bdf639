"""Random nests of `prim.If` and `prim.Loop`, in which tensors change their sizes and places.

They are built as IR, because PyTorch's own loops cannot change a size. Eager runs their ops.
"""

import os
import random

import devices
import pytest
from harness import assert_same, compile_on, randn
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from torchloom.dialects.functions import create_function, returned
from torchloom.dialects.printer import to_text
from torchloom.dialects.torch_types import TensorInfo, ValueTensorType
from torchloom.frontend.pytorch.eager import run_eagerly
from torchloom.passes.tracer import Tracer
from torchloom.shape_lib.dtypes import FLOAT32
from torchloom.shape_lib.symbolic import equal, less

PROGRAMS = 3 * int(os.environ.get("TORCHLOOM_EXAMPLES", 1))


def convolved(ops, x, _):
    weights = ops("view", ops("sin", ops("arange", 144, FLOAT32, None, None, None)), [4, 4, 3, 3])
    return ops("conv2d", x, ops("div.Scalar", weights, 4), None, [1, 1], [1, 1], [1, 1], 1)


OPS = [
    lambda ops, x, y: ops("add.Tensor", x, ops("amax", y, [2, 3], True), 1),
    lambda ops, x, y: ops("flip", ops("neg", x), [3]),
    lambda ops, x, y: ops("transpose.int", x, 2, 3),
    lambda ops, x, y: ops("max_pool2d", x, [3], [2], [1], [1], False),
    lambda ops, x, y: ops("cat", [x, ops("amin", x, [2], True)], 2),
    lambda ops, x, y: ops("cat", [ops("mul.Scalar", x, 0.5), ops("abs", x)], 3),
    lambda ops, x, y: ops("upsample_nearest2d", x, list(y.dims[2:]), None, None),
    lambda ops, x, y: ops("full_like", y, 0.25, None, None, None, None, None),
    convolved,
]


def steps(tracer, rng, values, depth, counters=()):
    """Adds to a copy of `values`. A loop's body is built again, so it draws from its own seed."""
    ops, values = tracer.apply, list(values)

    def some(count, among=values):
        return [rng.choice(among[-4:] if rng.random() < 0.7 else among) for _ in range(count)]

    def region(count, seed, *given, counters=counters):
        own = random.Random(seed)
        made = steps(tracer, own, [*values, *given], depth - 1, counters)
        return [own.choice(made[-3:] if own.random() < 0.8 else made) for _ in range(count)]

    def condition():
        [x] = some(1)
        tests = [equal(i % 2, 0) for i in counters]
        first = ops("item", ops("select.int", ops("reshape", x, [-1]), 0, 0))
        return rng.choice([less(0.0, first), x.dims[2] > x.dims[3], *tests])

    for _ in range(rng.randint(1, 3)):
        kind, count, a, b = rng.random(), rng.randint(1, 3), rng.random(), rng.random()
        if depth and kind < 0.3:
            values += ops(
                "prim.If", condition(), lambda: region(count, a), lambda: region(count, b)
            )
        elif depth and kind < 0.6:
            most = rng.choice([2, 3, values[0].dims[3] % 3])

            def body(i, *carried):
                return [True, *region(count, a, *carried, counters=(*counters, i))]

            values += ops("prim.Loop", most, rng.random() < 0.9 or condition(), some(count), body)
        else:
            values.append(rng.choice(OPS)(ops, *some(2)))
    return values


def random_program(seed):
    rng = random.Random(seed)
    sizes = rng.choice([(None, None), (5, 6)])
    block = Block(arg_types=[ValueTensorType(TensorInfo((1, 4, *sizes), FLOAT32))])
    block.add_op(end := func.ReturnOp())
    tracer = Tracer(function := create_function("main", block))
    tracer.move_to(end)
    values = [tracer.known[block.args[0]]]
    for _ in range(2):
        values = steps(tracer, rng, values, depth=2)
    end.operands = [x.ssa for x in values[-3:]]
    function.update_function_type()
    shapes = [(5, 6), (5, 6)] if all(sizes) else [(5, 6), (7, 1), (3, 17)]
    return function, [randn(1, 4, *shape, seed=n) for n, shape in enumerate(shapes)]


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_program(tmp_path, seed):
    function, inputs = random_program(seed)
    (path := tmp_path / "program.mlir").write_text(to_text(ModuleOp([function])))
    for backend in [devices.chosen] if devices.chosen else ["native", "interpreter"]:
        program = compile_on(backend, path)
        for x in inputs:
            values = run_eagerly(function, [x])
            expected = tuple(values[y] for y in returned(function))
            assert_same(program(x), expected, tolerance=1e-4, layout=False)
