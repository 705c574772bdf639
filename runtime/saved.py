"""The `.loom` format, which docs/deployment.md describes: a zip file around a JSON manifest."""

import dataclasses
import hashlib
import io
import json
import os
import zlib
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from itertools import starmap
from typing import IO, Any, NamedTuple

import numpy as np

from torchloom.base.errors import InputError, LoadError
from torchloom.base.target import obstacle_to_running
from torchloom.runtime import abi, templates
from torchloom.runtime.archives import Archive, Data, write_archive
from torchloom.runtime.calling import Calling
from torchloom.runtime.check_messages import as_assumption
from torchloom.runtime.dependence import Dependence, Selection
from torchloom.runtime.memory import aligned
from torchloom.runtime.signature import Layout, Signature, TensorSpec
from torchloom.runtime.threads import PoolCode
from torchloom.shape_lib import dtypes

VERSION = 3
_MANIFEST, _TEXT, _OBJECT, _SMALL = "manifest.json", "program.mlir", "code.o", "data/small"
_MOST_SMALL_BYTES = 1 << 12  # A member of its own costs about 250 bytes.

_Place = str | list[int]
"""A member's name, or a start and a size within `_SMALL`."""


class Source(NamedTuple):
    """A program as it was imported. The text names each weight as a `dense_resource`."""

    text: str
    weights: Mapping[str, Data]


class MachineCode(NamedTuple):
    triple: str
    features: frozenset[str]
    objects: tuple[bytes, ...]
    layout: abi.FrameLayout
    signature: Signature
    abi_version: int = abi.VERSION
    pool: PoolCode | None = None
    ptx: str = ""  # the kernels, if the objects launch them on a GPU. Only the cache stores this.


class Saved(NamedTuple):
    source: Source
    calling: Calling
    code: MachineCode
    gradients: "Gradients | None" = None


class Gradients(NamedTuple):
    """A program's whole backward function, and the parts of it that have been compiled."""

    dependence: Dependence
    source: Source
    programs: Mapping[Selection, Saved]


def name_of(data: Data) -> str:
    """A member is named after its content, so equal data is stored once."""
    return f"data/{hashlib.sha256(data).hexdigest()[:32]}"


class _Members:
    """Gives each piece of data its place in a file."""

    def __init__(self, omitted: Container[str]) -> None:
        self.large: dict[str, Data] = {}
        self.small = bytearray()
        self._omitted, self._starts = omitted, dict[str, int]()

    def place(self, data: Data) -> _Place:
        if (name := name_of(data)) in self._omitted:
            return name
        if len(data) > _MOST_SMALL_BYTES:
            self.large[name] = data
            return name
        if name not in self._starts:
            self._starts[name] = len(self.small)
            self.small += data
        return [self._starts[name], len(data)]


def _data_at(archive: Archive, omitted: Mapping[str, Data], place: _Place) -> Data:
    if isinstance(place, str):
        return omitted.get(place) or archive.read(place)
    start, size = place
    if start < 0 or len(data := memoryview(archive.read(_SMALL))[start : start + size]) != size:
        raise ValueError(f"{_SMALL} has no {size} bytes at {start}")
    return data


def write(file: IO[bytes], saved: Saved, omitted: Container[str] = ()) -> templates.Classes:
    """Writes the program. Returns the classes of the containers in its arguments and results.

    The members that are `omitted` must be given to `read`.
    """
    (source, calling, code, gradients), layout = saved, saved.code.layout
    members = _Members(omitted)
    classes: templates.Classes = {}
    interface = {
        "inputs": list(map(_encode_spec, code.signature.inputs)),
        "outputs": list(map(_encode_spec, code.signature.outputs)),
        "frame": vars(layout)
        | {"constants": [[slot, members.place(data.data)] for slot, data in layout.constants]},
    }
    if code.pool:
        interface["pool"] = {"source": code.pool.source, "code": members.place(code.pool.code)}
    if code.ptx:
        interface["ptx"] = members.place(code.ptx.encode())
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
        "weights": {name: members.place(data) for name, data in source.weights.items()},
        "code": {"triple": code.triple, "features": sorted(code.features), "abi": code.abi_version},
        "kernels": list(map(members.place, code.objects[1:])),
        "interface": interface,
        "seal": _seal(interface, code.objects),
        **({"gradients": _encode_gradients(gradients, members.place)} if gradients else {}),
    }
    texts = {_MANIFEST: json.dumps(manifest), _TEXT: source.text}
    write_archive(
        file, {**texts, _SMALL: bytes(members.small)}, {_OBJECT: code.objects[0], **members.large}
    )
    return classes


def read(
    file: IO[bytes],
    name: str,
    classes: templates.Classes | None = None,
    omitted: Mapping[str, Data] | None = None,
) -> Saved:
    if (start := file.read(4)) != b"PK\3\4":
        raise LoadError(name, "it is not a saved torchloom program" if start else "it is empty")
    try:
        archive = Archive(file)
    except Exception as error:
        raise LoadError(name, "it is truncated or damaged: its index is missing") from error
    try:
        if _MANIFEST not in archive.names:
            raise LoadError(name, f"it is not a saved torchloom program: it has no {_MANIFEST}")
        manifest = json.loads(bytes(archive.read(_MANIFEST)))
        if manifest["format"] != "torchloom" or manifest["version"] < 1:
            raise LoadError(name, "it is not a saved torchloom program")
        if manifest["version"] > VERSION:
            newer = f"its format is version {manifest['version']}, newer than this torchloom's"
            raise LoadError(name, f"{newer} {VERSION}; upgrade torchloom")
        return _decode(manifest, partial(_data_at, archive, omitted or {}), classes or {})
    except (LoadError, MemoryError):
        raise
    except InputError:
        raise LoadError(name, "there is not enough memory to read it") from None
    except Exception as error:  # zipfile and a malformed manifest fail in many ways.
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise LoadError(name, f"it is damaged: {reason}") from error


def _decode(manifest: Any, member: Callable[[_Place], Data], classes: templates.Classes) -> Saved:
    interface, machine = manifest["interface"], manifest["code"]
    objects = tuple(bytes(member(at)) for at in (_OBJECT, *manifest.get("kernels", ())))
    if manifest["seal"] != _seal(interface, objects):
        raise ValueError("its code and its manifest do not belong together")
    inputs, outputs = (tuple(map(_decode_spec, interface[key])) for key in ("inputs", "outputs"))
    layout = _decode_frame(interface["frame"], member)
    text = str(member(_TEXT), "utf-8")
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
    if pool := interface.get("pool"):
        pool = PoolCode(pool["source"], bytes(member(pool["code"])))
    signature = Signature(inputs, outputs)
    ptx = str(member(interface["ptx"]), "utf-8") if "ptx" in interface else ""
    code = MachineCode(triple, features, objects, layout, signature, machine["abi"], pool, ptx)
    gradients = (
        _decode_gradients(manifest["gradients"], member) if "gradients" in manifest else None
    )
    return Saved(Source(text, weights), calling, code, gradients)


def _encode_gradients(gradients: Gradients, place: Callable[[Data], _Place]) -> Any:
    """Each backward program is a file of its own within this one, which holds its weights."""
    weights = {name: place(data) for name, data in gradients.source.weights.items()}
    programs = []
    for selection, program in gradients.programs.items():
        write(file := io.BytesIO(), program, {at for at in weights.values() if isinstance(at, str)})
        programs.append([selection, place(file.getvalue())])
    text = place(zlib.compress(gradients.source.text.encode()))
    return {"dependence": gradients.dependence, "text": text, "weights": weights, "code": programs}


def _decode_gradients(entry: Any, member: Callable[[_Place], Data]) -> Gradients:
    def frozen(x: Any) -> Any:
        return tuple(map(frozen, x)) if isinstance(x, list) else x

    shared = {at: member(at) for at in entry["weights"].values() if isinstance(at, str)}
    programs = {
        Selection(*frozen(selection)): read(io.BytesIO(member(at)), "its gradients", None, shared)
        for selection, at in entry["code"]
    }
    weights = {name: member(at) for name, at in entry["weights"].items()}
    source = Source(zlib.decompress(member(entry["text"])).decode(), weights)
    return Gradients(Dependence(*frozen(entry["dependence"])), source, programs)


def _decode_frame(frame: Any, member: Callable[[_Place], Data]) -> abi.FrameLayout:
    read_once = tuple(frame.get("read_once", ()))

    def constant(slot: int, at: _Place) -> abi.Constant:
        data = np.frombuffer(member(at), np.uint8)
        return abi.Constant(slot, data if slot in read_once else aligned(data))

    return abi.FrameLayout(
        words=frame["words"],
        constants=tuple(starmap(constant, frame["constants"])),
        prepared=tuple(starmap(abi.Prepared, frame.get("prepared", ()))),
        read_once=read_once,
        **{key: tuple(frame[key]) for key in ("inputs", "outputs", "buffers", "messages")},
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
    if stored.code.ptx:
        return "its code is for a GPU"
    return obstacle_to_running(stored.code.triple, stored.code.features)
