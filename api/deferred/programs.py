"""Turns the structure of a segment into a module of the torch dialect, and compiles that."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Attribute, Block, SSAValue

from torchloom.base.collector import collector_paused
from torchloom.deferred.gpu import cast_corrections
from torchloom.deferred.layouts import CPU
from torchloom.deferred.nodes import LITERAL, Op, Size, concrete, execute, is_cast_to_integer
from torchloom.deferred.segments import Input, Structure
from torchloom.dialects import torch_types as types
from torchloom.dialects.functions import Attributes, create_function, order_attribute
from torchloom.dialects.loom import ONE_THREAD, ROUNDED, STRIDED, UNFUSED
from torchloom.dialects.torch_builder import TorchBuilder
from torchloom.driver.compilation import compile_code, compile_module, source_of
from torchloom.driver.signatures import flat_calling
from torchloom.frontend.pytorch.eager_build import fuses_linear_coordinates
from torchloom.runtime.cuda import CudaExecutable
from torchloom.runtime.filling import Filler
from torchloom.shape_lib import dtypes
from torchloom.shape_lib.rules import OPS

_SHARED_PROGRAMS = 256  # between the callables of a process
_NUMBER_TYPES = {int: types.INT, float: types.FLOAT}


@lru_cache(_SHARED_PROGRAMS)
@collector_paused()
def program_for(structure: Structure) -> Filler:
    """Raises `CompileError` if the compiler refuses it."""
    module = module_for(structure)
    if structure.gpu != CPU:
        executable = compile_module(module, None, "cuda", None, lambda step: None).executable
        assert isinstance(executable, CudaExecutable)
        return executable.filler()
    code = compile_code(module, source_of(module), flat_calling(module), lambda step: None)
    return Filler.on_cpu(code)


def module_for(structure: Structure) -> ModuleOp:
    instructions, order, may_reorder, gpu = structure
    builder = _Builder(gpu != CPU)
    builder.b.add(func.ReturnOp(execute(instructions, builder.input, builder.add)))
    is_rounded = instructions[-1][0].dtype.is_floating_point and not may_reorder
    result = order_attribute(order) | ({ROUNDED: UnitAttr()} if is_rounded else {})
    return ModuleOp([create_function("main", builder.block, builder.attributes, [result])])


def _dtype(dtype: torch.dtype | None) -> dtypes.DType:
    return dtypes.BY_NAME[str(dtype).removeprefix("torch.")]


def _tensor_type(sizes: tuple[int | None, ...], dtype: torch.dtype | None) -> Attribute:
    return types.ValueTensorType(types.TensorInfo(sizes, _dtype(dtype)))


class _Builder:
    def __init__(self, is_for_gpu: bool) -> None:
        self._is_for_gpu = is_for_gpu
        self.block, self.attributes = Block(), list[Attributes]()
        self.b = TorchBuilder(self.block.add_op)

    def input(self, op: Op) -> SSAValue:
        x = Input(*op.arguments)
        gaps: Attributes = {STRIDED: UnitAttr()} if x.has_gaps else {}
        return self._argument(_tensor_type(x.sizes, op.dtype), {**order_attribute(x.order), **gaps})

    def add(self, op: Op, operands: list[SSAValue]) -> SSAValue:
        if op.target == LITERAL:
            return self.b.literal(np.array(op.arguments[0], _dtype(op.dtype).numpy))
        arguments: list[Any] = concrete(op.arguments, iter(operands), self._number)
        arguments = [_dtype(x) if isinstance(x, torch.dtype) else x for x in arguments]
        results = [_tensor_type((None,) * op.rank, op.dtype) if op.dtype else types.INT]
        [value] = self.b.call(op.target, *arguments, results=results)
        attributes: Any = value.owner.attributes  # type: ignore[union-attr]
        attributes |= order_attribute(op.input_order or ())
        if self._is_for_gpu:  # Its coordinates are always fused, and it has no threads.
            return self._corrected(op, operands[0], value) if op.target == "_to_copy" else value
        if OPS[op.target].depends_on_build and not fuses_linear_coordinates():
            attributes[UNFUSED] = UnitAttr()
        if op.has_one_thread:
            attributes[ONE_THREAD] = UnitAttr()
        return value

    def _corrected(self, op: Op, x: Any, cast: SSAValue) -> SSAValue:
        """The conversion of `x`, as eager has it on a GPU."""
        if not is_cast_to_integer(source := getattr(torch, str(x.type.data.dtype)), op.dtype):
            return cast
        masks = [_tensor_type((None,) * op.rank, torch.bool)]
        for least, integer in cast_corrections(source, op.dtype):
            test = ("isnan", x) if math.isnan(least) else ("ge.Scalar", x, least)
            [mask] = self.b.call(*test, results=masks)
            [cast] = self.b.call("masked_fill.Scalar", cast, mask, integer, results=[cast.type])
        return cast

    def _argument(self, type_: Attribute, attributes: Attributes) -> SSAValue:
        self.attributes.append(attributes)
        return self.block.insert_arg(type_, len(self.block.args))

    def _number(self, kind: type) -> SSAValue:
        if kind is not Size:
            return self._argument(_NUMBER_TYPES[kind], {})
        # As the size of a tensor that is never read, it is known not to be negative.
        unread = self._argument(_tensor_type((None,), torch.uint8), {})
        return self.b.call("size.int", unread, 0)[0]
