"""Every inference op of Core ATen compiles."""

import torch
from harness import case, checked, randn

from torchloom.frontend.pytorch.importer.complex_ops import COMPLEX_OPS
from torchloom.frontend.pytorch.operators import is_importable, is_random, op_name_of

aten = torch.ops.aten

# Ops that import replaces, each with a program that has it.
REPLACED = {
    "atan2.out": case(lambda x: aten.atan2.out(x, x + 1, out=torch.empty(3, 4)), randn(3, 4)),
    "resize_": case(lambda x: (x + 1).resize_(2, 6), randn(3, 4)),
    "sym_is_contiguous": case(lambda x: x + aten.sym_is_contiguous(x.t()), randn(3, 4)),
}
LEFT_OUT = {"sym_storage_offset": "a tensor here has no storage that it could be a part of"}

test_replaced_ops = checked(REPLACED)


def test_every_core_op_is_accounted_for():
    names = (n for n in torch._C._dispatch_get_all_op_names() if n.startswith("aten::"))
    parts = (name.removeprefix("aten::").partition(".") for name in names)
    ops = (getattr(getattr(aten, name), overload or "default") for name, _, overload in parts)
    core = [op for op in ops if torch.Tag.core in op.tags]
    inference = (op for op in core if not is_random(op) and "_backward" not in op.name())
    others = {op_name_of(op) for op in inference if not is_importable(op)} - COMPLEX_OPS
    assert others == {*REPLACED, *LEFT_OUT}
