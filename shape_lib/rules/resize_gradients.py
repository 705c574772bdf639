"""The backward ops of resizes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torchloom.shape_lib.meta import TensorMeta, require_at_least, require_entries, rule
from torchloom.shape_lib.operands import require_gradient_of
from torchloom.shape_lib.ops import Layout
from torchloom.shape_lib.rules.resize import RESIZES, Resize, resize
from torchloom.shape_lib.symbolic import Dim


def resize_backward(
    kind: Resize,
    gradient: TensorMeta,
    output_size: Sequence[Dim],
    input_size: Sequence[Dim],
    *options: Any,
) -> TensorMeta:
    require_entries(input_size, kind.rank + 2, "input_size")
    require_at_least(input_size, 0, "input_size")
    x = TensorMeta(tuple(input_size), gradient.dtype)
    require_gradient_of(resize(kind, x, output_size, *options), gradient)
    return x


for _name, _kind in RESIZES.items():
    _is_contiguous = any(word in _name for word in ("bicubic", "lanczos", "nearest3d", "exact3d"))
    _layout = None if _is_contiguous else Layout.LIKE_INPUT
    rule(f"{_name}_backward", layout=_layout)(partial(resize_backward, _kind))
