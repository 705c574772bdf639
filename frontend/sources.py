"""Imports each kind of model. torch is imported only for the kinds that need it."""

import os
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from torchloom.errors import CompileError, Diagnostic
from torchloom.frontend.mlir import parse_text, read_text
from torchloom.runtime.nesting import Calling

_OTHER_FILES = {
    ".loom": "; this one is compiled already, so use torchloom.load",
    **dict.fromkeys(
        (".pt", ".pth", ".ckpt", ".safetensors"),
        "; load this one with PyTorch, and compile the module or save it with torch.export.save",
    ),
}


def import_model(
    model: Any, example_inputs: Any, dynamic_shapes: Any
) -> tuple[ModuleOp, Calling | None]:
    """The model's IR, and how its arguments and results nest if they are not just flat."""
    if isinstance(model, str | os.PathLike):
        model = Path(model)
        suffix = model.suffix.lower()
        if suffix not in (".mlir", ".mlirbc", ".onnx", ".pt2"):
            shown = str(model) if len(str(model)) < 256 and "\n" not in str(model) else "the model"
            advice = _OTHER_FILES.get(suffix, "")
            raise CompileError(
                Diagnostic(f"expected the path of a .mlir, .onnx or .pt2 file{advice}", shown)
            )
        if suffix in (".mlir", ".mlirbc"):  # Bytecode is refused, with advice.
            if dynamic_shapes is not None:
                raise CompileError("dynamic_shapes does not apply to text; write '?' in its types")
            return parse_text(read_text(model), str(model)), None
        if suffix == ".onnx":
            if dynamic_shapes is not None:
                raise CompileError("dynamic_shapes does not apply to ONNX; name sizes in the model")
            return _import_onnx(model)
    from torchloom.frontend.capture import capture
    from torchloom.frontend.exported import import_exported

    return import_exported(capture(model, example_inputs, dynamic_shapes))


def _import_onnx(path: Path) -> tuple[ModuleOp, Calling]:
    try:
        from torchloom.frontend.onnx import import_onnx
    except ImportError as error:
        advice = f"reading ONNX needs the extra 'onnx': pip install 'torchloom[onnx]' ({error})"
        raise CompileError(Diagnostic(advice, str(path))) from None
    return import_onnx(path)
