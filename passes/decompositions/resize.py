"""`F.interpolate` as TorchScript and ONNX importers leave it: one op for every mode."""

from collections.abc import Sequence
from typing import Any

from torchloom.dialects.shorthands import Ops
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.meta import TensorMeta, require
from torchloom.shape_lib.rules.resize import RESIZES, Resize, scaled_sizes
from torchloom.shape_lib.symbolic import Dim, Float


@decomposes("__interpolate.size_list_scale_list")
def interpolate(
    ops: Ops,
    x: TensorMeta,
    size: Sequence[Dim] | None,
    scale_factor: Sequence[Float] | None,
    mode: str,
    align_corners: bool | None,
    recompute_scale_factor: bool | None,
    antialias: bool,
) -> Any:
    given = size if scale_factor is None else scale_factor
    one_of = (size is None) != (scale_factor is None)
    require(one_of, "exactly one of size and scale_factor must be given")
    assert given is not None
    rank = len(given)
    sizes = x.with_rank(rank + 2)[2:]
    require(size is None or not recompute_scale_factor, "recompute_scale_factor needs scale_factor")
    if scale_factor is not None and (recompute_scale_factor or mode == "area"):
        size, scale_factor = scaled_sizes(sizes, scale_factor), None
    names = {kind: name for name, kind in RESIZES.items()}
    names |= {Resize("area", n): f"adaptive_avg_pool{n}d" for n in (1, 2, 3)}
    kind = Resize(mode, rank, bool(antialias))
    suffix = " with antialias" if antialias else ""
    require(kind in names, f"mode '{mode}'{suffix} does not resize {rank} dimensions")
    if kind.copies or mode in ("area", "lanczos"):
        # torch-mlir's ONNX path passes False where PyTorch insists on None.
        require(not align_corners, f"align_corners does not apply to mode '{mode}'")
    if mode == "area":
        return ops(names[kind], x, size)
    options = [] if kind.copies else [bool(align_corners)]
    return ops(f"{names[kind]}.vec", x, size, *options, scale_factor)
