"""A module of linalg or of loops, as something that a program can call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.dataflow import is_tensor
from torchloom.dialects.functions import entry_function, preparation
from torchloom.interpreter.core import Interpreter
from torchloom.runtime.arrays import NUMPY, NumpyArrays
from torchloom.runtime.signature import Signature


class InterpretedExecutable:
    def __init__(self, module: ModuleOp, signature: Signature) -> None:
        self.signature = signature
        self._interpreter, self._body = Interpreter(module), entry_function(module).body.block
        if once := preparation(module):
            self._interpreter.prepared.update(
                enumerate(self._interpreter.call(once.body.block, ()))
            )

    def run(self, inputs: Sequence[tuple[Any, int]], arrays: NumpyArrays) -> list[Any]:
        arguments = []
        for (x, _), spec, parameter in zip(inputs, self.signature.inputs, self._body.args):
            array = (NUMPY if isinstance(x, np.ndarray) else arrays).to_numpy(x)
            array = array.view(dtype_of(parameter.type).numpy)
            array.flags.writeable = False
            # A memref has its axes in memory order; a tensor has no layout.
            arguments.append(array if is_tensor(parameter) else array.transpose(spec.order))
        results = self._interpreter.call(self._body, arguments)
        terminator: Any = self._body.last_op
        outputs = []
        for array, spec, result in zip(results, self.signature.outputs, terminator.operands):
            laid_out = array.transpose(spec.order).copy() if is_tensor(result) else array
            outputs.append(arrays.from_numpy(laid_out.view(spec.dtype.numpy).transpose(spec.axes)))
        return outputs
