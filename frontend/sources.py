"""Imports each kind of model. torch is imported only for the kinds that need it."""

import os
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from torchloom.base.errors import CompileError, Diagnostic, errors_at
from torchloom.dialects.functions import entry_function
from torchloom.dialects.locations import file_location
from torchloom.frontend.mlir.parser import parse_text, read_text
from torchloom.runtime.calling import Calling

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
            message = "expected the path of a .mlir, .onnx or .pt2 file"
            if len(str(model)) >= 256 or "\n" in str(model):
                raise CompileError(f"{message}, but got text; write it to a file")
            raise CompileError(Diagnostic(message + _OTHER_FILES.get(suffix, ""), str(model)))
        if suffix in (".mlir", ".mlirbc"):  # Bytecode is refused, with advice.
            if dynamic_shapes is not None:
                raise CompileError("dynamic_shapes does not apply to text; write '?' in its types")
            return parse_text(read_text(model), str(model)), None
        if suffix == ".onnx":
            if dynamic_shapes is not None:
                raise CompileError("dynamic_shapes does not apply to ONNX; name sizes in the model")
            return _import_onnx(model)
    return _import_pytorch(model, example_inputs, dynamic_shapes)


def is_traced(model: Any) -> bool:
    """Whether the model's signature comes from examples. Files and exported programs have one."""
    if isinstance(model, str | os.PathLike):
        return False
    from torch.export import ExportedProgram

    return not isinstance(model, ExportedProgram)


def _import_pytorch(
    model: Any, example_inputs: Any, dynamic_shapes: Any
) -> tuple[ModuleOp, Calling]:
    """An error that belongs to no op is reported at the model's definition, or at its file."""
    from torchloom.frontend.pytorch.capture.export import capture
    from torchloom.frontend.pytorch.capture.tracing import definition_line
    from torchloom.frontend.pytorch.importer.all_sides import import_exported

    place = (str(model), 0) if isinstance(model, Path) else definition_line(model)
    with errors_at(*place or ()):
        module, calling = import_exported(capture(model, example_inputs, dynamic_shapes))
    if place:
        entry_function(module).location = file_location(*place)
    return module, calling


def _import_onnx(path: Path) -> tuple[ModuleOp, Calling]:
    try:
        from torchloom.frontend.onnx.importer import import_onnx
    except ImportError as error:
        advice = f"reading ONNX needs the extra 'onnx': pip install 'torchloom[onnx]' ({error})"
        raise CompileError(Diagnostic(advice, str(path))) from None
    return import_onnx(path)
