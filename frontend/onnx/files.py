"""Reads an ONNX file, and the weights that it keeps in files beside it."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from numpy.typing import NDArray

from torchloom.base.errors import CompileError, Diagnostic
from torchloom.shape_lib import dtypes


def read_model(path: Path) -> onnx.ModelProto:
    """The model with its local functions inlined. External weights stay where they are."""
    try:
        model = onnx.load_model_from_string(path.read_bytes())
        if not model.HasField("graph"):
            raise ValueError("it has no graph")
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except OSError as error:
        message = f"cannot read it: {error.strerror}"
    except Exception as error:  # protobuf and onnx's C++ raise exceptions of many kinds.
        message = f"this is not a valid ONNX model: {error}"
    raise CompileError(Diagnostic(message, str(path)))


def read_tensor(tensor: onnx.TensorProto, model: Path) -> NDArray[Any]:
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError(f"its shape is {list(tensor.dims)}")
        if tensor.data_location == tensor.EXTERNAL:
            return _read_external(tensor, model)
        return onnx.numpy_helper.to_array(tensor)
    except (OSError, ValueError, RuntimeError) as error:
        message = f"cannot read the tensor '{tensor.name}': {error}"
        raise CompileError(Diagnostic(message, str(model))) from None


def _folders_of(model: Path) -> list[Path]:
    """The folders that may hold a model's weights, so that an untrusted model reads nothing else.

    In the Hugging Face cache, a repository's files are links into its `blobs`. Large ones lead
    on from there to the `blobs` that all repositories share.
    """
    folders = [model.parent.resolve()]
    if model.is_symlink():
        store = (model.parent / model.readlink()).parent.resolve()
        if store.name == "blobs":
            folders += [store, store.parent.parent / "blobs"]
    return folders


def _read_external(tensor: onnx.TensorProto, model: Path) -> NDArray[Any]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = Path(entries.get("location", ""))
    file = (model.parent / location).resolve()
    is_the_models = any(folder in file.parents for folder in _folders_of(model))
    if location.is_absolute() or ".." in location.parts or not is_the_models:
        raise ValueError(f"'{location}' is not inside the model's folder")
    if not file.is_file():
        raise ValueError(f"there is no file '{location}' beside the model")
    dtype, count = dtypes.BY_ONNX[tensor.data_type].numpy, math.prod(tensor.dims)
    offset, length = int(entries.get("offset", 0)), count * dtype.itemsize
    is_inside = 0 <= offset <= file.stat().st_size - length
    if not is_inside or int(entries.get("length", length)) != length:
        raise ValueError(f"'{location}' does not hold its {length} bytes at offset {offset}")
    return np.fromfile(file, dtype, count, offset=offset).reshape(tensor.dims)
