"""The `.loom` format, which docs/deployment.md describes: a zip file around a JSON manifest."""

import dataclasses
import hashlib
import json
import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, NamedTuple

from torchloom.base.errors import LoadError
from torchloom.base.target import obstacle_to_running
from torchloom.runtime import abi, templates
from torchloom.runtime.calling import Calling
from torchloom.runtime.check_messages import as_assumption
from torchloom.runtime.memory import aligned_copy
from torchloom.runtime.signature import Layout, Signature, TensorSpec
from torchloom.shape_lib import dtypes

VERSION = 2
_MANIFEST, _TEXT, _OBJECT = "manifest.json", "program.mlir", "code.o"


class Source(NamedTuple):
    """A program as it was imported. The text names each weight as a `dense_resource`."""

    text: str
    weights: Mapping[str, bytes]


class MachineCode(NamedTuple):
    triple: str
    features: frozenset[str]
    objects: tuple[bytes, ...]
    layout: abi.FrameLayout
    signature: Signature
    abi_version: int = abi.VERSION


class Saved(NamedTuple):
    source: Source
    calling: Calling
    code: MachineCode


def write(file: IO[bytes], saved: Saved) -> templates.Classes:
    """Writes the program. Returns the classes of the containers in its arguments and results."""
    (source, calling, code), layout = saved, saved.code.layout
    members: dict[str, Any] = {_TEXT: source.text.encode(), _OBJECT: code.objects[0]}

    def member(data: Any) -> str:
        """Equal data is stored once."""
        members[name := f"data/{hashlib.sha256(data).hexdigest()[:32]}"] = data
        return name

    classes: templates.Classes = {}
    interface = {
        "inputs": list(map(_encode_spec, code.signature.inputs)),
        "outputs": list(map(_encode_spec, code.signature.outputs)),
        "frame": vars(layout)
        | {"constants": [[slot, member(data)] for slot, data in layout.constants]},
    }
    manifest = {
        "format": "torchloom",
        "version": VERSION,
        "parameters": [[k, templates.encode(v, classes)] for k, v in calling.parameters.items()],
        "result": templates.encode(calling.result, classes),
        "other_result": templates.encode(calling.other_result, classes),
        "ordered": calling.ordered,
        "laid_out": calling.laid_out,
        "checks": calling.checks,
        **({"floats": calling.floats} if calling.floats else {}),
        "weights": {name: member(data) for name, data in source.weights.items()},
        "code": {"triple": code.triple, "features": sorted(code.features), "abi": code.abi_version},
        "kernels": list(map(member, code.objects[1:])),
        "interface": interface,
        "seal": _seal(interface, code.objects),
    }
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in ({_MANIFEST: json.dumps(manifest, indent=1)} | members).items():
            # No timestamp, so that the same program gives the same file.
            archive.writestr(zipfile.ZipInfo(name), data if isinstance(data, str) else bytes(data))
    return classes


def read(file: IO[bytes], name: str, classes: templates.Classes | None = None) -> Saved:
    if (start := file.read(4)) != b"PK\3\4":
        raise LoadError(name, "it is not a saved torchloom program" if start else "it is empty")
    try:
        archive = zipfile.ZipFile(file)
    except Exception as error:
        raise LoadError(name, "it is truncated or damaged: its index is missing") from error
    try:
        if _MANIFEST not in archive.namelist():
            raise LoadError(name, f"it is not a saved torchloom program: it has no {_MANIFEST}")
        manifest = json.loads(archive.read(_MANIFEST))
        if manifest["format"] != "torchloom" or manifest["version"] < 1:
            raise LoadError(name, "it is not a saved torchloom program")
        if manifest["version"] > VERSION:
            newer = f"its format is version {manifest['version']}, newer than this torchloom's"
            raise LoadError(name, f"{newer} {VERSION}; upgrade torchloom")
        return _decode(manifest, archive.read, classes or {})
    except (LoadError, MemoryError):
        raise
    except Exception as error:  # zipfile and a malformed manifest fail in many ways.
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise LoadError(name, f"it is damaged: {reason}") from error


def _decode(manifest: Any, member: Callable[[str], bytes], classes: templates.Classes) -> Saved:
    interface, machine = manifest["interface"], manifest["code"]
    objects = tuple(map(member, (_OBJECT, *manifest.get("kernels", ()))))
    if manifest["seal"] != _seal(interface, objects):
        raise ValueError("its code and its manifest do not belong together")
    inputs, outputs = (tuple(map(_decode_spec, interface[key])) for key in ("inputs", "outputs"))
    frame = interface["frame"]
    constants = (abi.Constant(slot, aligned_copy(member(at))) for slot, at in frame["constants"])
    lists = {key: tuple(frame[key]) for key in ("inputs", "outputs", "buffers", "messages")}
    layout = abi.FrameLayout(words=frame["words"], constants=tuple(constants), **lists)
    text = member(_TEXT).decode()
    if manifest["version"] == 1:
        manifest |= {
            "ordered": [],
            "laid_out": [],
            "checks": _checks_of_version_1(text, layout.messages),
        }
    input_positions: list[int] = []
    output_positions: list[int] = []
    calling = Calling(
        {str(k): templates.decode(v, classes, input_positions) for k, v in manifest["parameters"]},
        templates.decode(manifest["result"], classes, output_positions),
        tuple(map(str, manifest["ordered"])),
        tuple(_layout(*entry) for entry in manifest["laid_out"]),
        tuple(map(str, manifest["checks"])),
        templates.decode(manifest.get("other_result"), classes, output_positions),
        tuple(map(int, manifest.get("floats", ()))),
    )
    if (
        sorted(input_positions) != list(range(len(inputs)))
        or not set(calling.floats) <= set(input_positions)
        or not set(output_positions) <= set(range(len(outputs)))
    ):
        raise ValueError("its parameters or its result do not fit its code")
    weights = {name: member(at) for name, at in manifest["weights"].items()}
    triple, features = str(machine["triple"]), frozenset(map(str, machine["features"]))
    return Saved(
        Source(text, weights),
        calling,
        MachineCode(triple, features, objects, layout, Signature(inputs, outputs), machine["abi"]),
    )


def _checks_of_version_1(text: str, messages: Sequence[str]) -> list[str]:
    """The assumptions of a version 1 file: the error messages that also occur in its text.

    The other messages belong to the ops' own checks, which passes add later.
    """
    own = (m for m in messages if f'"{m.rpartition(", at ")[0] or m}"' in text)
    return list(dict.fromkeys(map(as_assumption, own)))


def _seal(interface: Any, objects: Sequence[bytes]) -> str:
    """A hash that binds code to its interface. With the wrong one it would access out of bounds."""
    described = json.dumps(interface, sort_keys=True).encode()
    return hashlib.sha256(b"".join((described, *objects))).hexdigest()


def _encode_spec(spec: TensorSpec) -> Any:
    fields = {field.name: getattr(spec, field.name) for field in dataclasses.fields(spec)}
    return fields | {"dtype": spec.dtype.name}


def _decode_spec(entry: Any) -> TensorSpec:
    sizes, order = tuple(entry["sizes"]), tuple(entry["order"])
    dtype = dtypes.BY_NAME[entry["dtype"]]
    return TensorSpec(
        entry["name"], dtype, sizes, order, entry["is_scalar"], entry.get("free_strides", 0)
    )


def _layout(name: str, position: int, order: list[int], strides: list[int] | bool) -> Layout:
    """For a dense argument, `strides` may be just True."""
    gaps = () if isinstance(strides, bool) else tuple(strides)
    return Layout(str(name), int(position), tuple(order), gaps)


def read_saved(path: str | os.PathLike[str]) -> Saved:
    try:
        with open(os.fspath(path), "rb") as file:
            return read(file, os.fspath(path))
    except OSError as error:
        raise LoadError(os.fspath(path), error.strerror or str(error)) from None


def obstacle_to_loading(stored: Saved) -> str | None:
    if stored.code.abi_version != abi.VERSION:
        return "its code is from another release of torchloom"
    return obstacle_to_running(stored.code.triple, stored.code.features)
