"""A call of a GPU's library. PyTorch makes it on the CPU instead."""

from importlib import import_module

import numpy as np

from torchloom.dialects.loom_external import ExternalCallOp
from torchloom.interpreter.core import Frame, Shaped, check_bounds, executes
from torchloom.runtime.arrays import torch_tensors
from torchloom.runtime.external import Call, layouts_of


@executes("loom.external_call")
def call(frame: Frame, op: ExternalCallOp, *operands: Shaped) -> Shaped:
    description, count = op.description, len(op.inputs)
    buffers, numbers = operands[:count], [np.asarray(x).item() for x in operands[count:]]
    for buffer, (offset, shape, strides) in zip(buffers, layouts_of(description, numbers)):
        if 0 not in shape:
            last = offset + sum((n - 1) * step for n, step in zip(shape, strides))
            check_bounds(op, np.array([offset, last]), buffer.data.size)
    addresses, cpu = [x.data.ctypes.data for x in buffers], import_module("torch").device("cpu")
    result = Call(description, addresses + numbers, cpu)()
    return Shaped(torch_tensors().to_numpy(result.as_strided([result.numel()], [1])))
