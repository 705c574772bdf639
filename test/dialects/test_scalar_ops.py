"""The ops on numbers and lists that only text has, against PyTorch's own, on run-time values."""

import operator

import pytest
import torch
from harness import assert_same
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block

import torchloom
from torchloom.dialects import torch_types as types
from torchloom.dialects.functions import create_function
from torchloom.dialects.printer import to_text
from torchloom.dialects.schemas import SCHEMAS
from torchloom.dialects.torch_builder import TorchBuilder
from torchloom.dialects.torch_values import type_of
from torchloom.shape_lib import dtypes
from torchloom.shape_lib.meta import TensorMeta

NUMBERS = {"int": (-7, 3), "float": (-7.5, 2.0), "Scalar": (-7, 2.5), "bool": (True, False)}
SAMPLES = NUMBERS | {"int[]": ([4, 3, 9], [4, 3, 8]), "bool[]": ([True, False],)}
PLAIN = {
    name: [SAMPLES[p.type][n] for n, p in enumerate(schema.parameters)]
    for name, schema in SCHEMAS.items()
    if schema.results and schema.results[0] in NUMBERS
    if all(p.type in SAMPLES for p in schema.parameters)
}
X, ONE = torch.arange(12.0).reshape(2, 1, 6), torch.tensor(2.75)
CALLS = PLAIN | {
    "sqrt.int": [7],
    "sqrt.float": [7.5],
    "Int.Tensor": [ONE],
    "IntImplicit": [torch.tensor(5)],
    "Float.Tensor": [torch.tensor(5)],
    "Bool.Tensor": [ONE],
    "ScalarImplicit": [ONE],
    "len.Tensor": [X],
    "prim.dtype": [X],
    "is_floating_point": [X],
    "add.t": [[1, 2], [3]],
    "list.t": [[1, 2]],
    "prim.NumToTensor.Scalar": [0.1],
    "tensor": [[3, 4], None, None, False],
    "tensor.float": [0.5, None, None, False],
    "_shape_as_tensor": [X],
    "broadcast_to": [X, [2, 3, 6]],
    "prims.collapse": [X, 1, 2],
    "view.dtype": [X, torch.int32],
    "prims.split_dim": [X, 2, 3],
    "prims.squeeze": [X, [1]],
    "slice.t": [[1, 2, 3, 4], -3, None, 2],
    "mul.left_t": [[1, 2], 2],
}
# From this position on, the arguments must be constants.
FIRST_CONSTANT = {"tensor": 1, "tensor.float": 1, "slice.t": 1, "mul.left_t": 1, "broadcast_to": 1}
FIRST_CONSTANT |= {name: 1 for name in CALLS if name.startswith(("prims.", "view."))}


# Python cannot call PyTorch's ops on lists of any type.
ON_LISTS = {
    "add.t": operator.add,
    "mul.left_t": operator.mul,
    "list.t": list,
    "slice.t": lambda items, *limits: items[slice(*limits)],
    "tensor": lambda data, *options: torch.tensor(data),
}


def eager(name, arguments):
    if name in ON_LISTS:
        return ON_LISTS[name](*arguments)
    space, _, name = name.partition(".") if name.startswith("prim") else ("aten", "", name)
    name, _, overload = name.partition(".")
    op = getattr(getattr(getattr(torch.ops, space), name), overload or "default")
    positional = [a for a, p in zip(arguments, op._schema.arguments) if not p.kwarg_only]
    return op(*positional)


def type_like(x):
    is_tensor = isinstance(x, torch.Tensor)
    return type_of(TensorMeta(tuple(x.shape), dtypes.BY_NAME[str(x.dtype)[6:]]) if is_tensor else x)


@pytest.mark.parametrize("name", CALLS)
def test_as_in_pytorch(name, tmp_path):
    block, inputs, expected = Block(), [], eager(name, CALLS[name])
    b, count = TorchBuilder(block.add_op), FIRST_CONSTANT.get(name)

    def as_input(x):
        if isinstance(x, list):
            return list(map(as_input, x))
        inputs.append(x)
        return block.insert_arg(type_like(x), len(block.args))

    variables = list(map(as_input, CALLS[name][:count]))
    constants = [dtypes.INT32 if x is torch.int32 else x for x in CALLS[name][len(variables) :]]
    results = b.call(name, *variables, *constants, results=[type_like(expected)])
    if isinstance(expected, list):
        items = range(len(expected))
        [length] = b.call("len.t", *results)
        results = [
            length,
            *(b.call("__getitem__.t", *results, n, results=[types.INT])[0] for n in items),
        ]
        expected = (len(expected), *expected)
    b.add(ReturnOp(*results))
    (path := tmp_path / "op.mlir").write_text(to_text(ModuleOp([create_function("main", block)])))
    assert_same(torchloom.compile(path, backend="interpreter")(*inputs), expected, exact=True)
