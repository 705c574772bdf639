"""The interpreter stops where native code would do something undefined."""

import numpy as np
import pytest

import torchloom
from torchloom.compiler import build_program
from torchloom.frontend.mlir.parser import parse_text

ACCESSES = {
    "tensor.extract": ("tensor", "%y = tensor.extract %x[%i] : tensor<8xf32>", 7),
    "memref.load": ("memref", "%y = memref.load %x[%i] : memref<8xf32>", 7),
    "memref.store": ("memref", "memref.store %value, %buffer[%i] : memref<8xf32>", 7),
    "vector.load": ("memref", "%y = vector.load %x[%i] : memref<8xf32>, vector<4xf32>", 4),
    "vector.store": ("memref", "vector.store %v, %buffer[%i] : memref<8xf32>, vector<4xf32>", 4),
    "vector.gather": (
        "memref",
        "%y = vector.gather %x[%i] [%offsets], %mask, %v"
        " : memref<8xf32>, vector<4xi64>, vector<4xi1>, vector<4xf32> into vector<4xf32>",
        5,
    ),
}


def run(kind, access, index):
    text = f"""func.func @main(%x: {kind}<8xf32>) {{
        %i = arith.constant {index} : index
        %value = arith.constant 1.0 : f32
        %v = arith.constant dense<1.0> : vector<4xf32>
        %offsets = arith.constant dense<[0, 2, 1, 99]> : vector<4xi64>
        %mask = arith.constant dense<[true, true, true, false]> : vector<4xi1>
        %buffer = memref.alloc() : memref<8xf32>
        {access}
        return
    }}"""
    build_program(parse_text(text), None, "interpreter")(np.zeros(8, np.float32))


@pytest.mark.parametrize("op", ACCESSES)
def test_an_access_must_be_in_bounds(op):
    kind, access, last = ACCESSES[op]
    run(kind, access, last)
    for index, element in ((-1, -1), (last + 1, 8)):
        message = f":8:9: error: '{op}' accesses element {element} of 8"
        with pytest.raises(torchloom.TorchloomError, match=message):
            run(kind, access, index)


def test_an_input_cannot_be_written():
    with pytest.raises(torchloom.TorchloomError, match="writes to an input"):
        run("memref", "memref.store %value, %x[%i] : memref<8xf32>", 0)
