"""Writes a program's results: as `.npy`, `.npz` or `.json`, or as images."""

import io
import re
import zipfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from torchloom.base.errors import InputError
from torchloom.runtime.nesting import Leaf, Typed, children_of
from torchloom.shape_lib.dtypes import is_bfloat16
from torchloom.tools.data.layouts import possible_layouts, size_of
from torchloom.tools.data.write_image import FORMATS, encoded_image
from torchloom.tools.data.write_json import encoded_json

if TYPE_CHECKING:
    from torchloom.tools.data.read_image import Picture

Results = dict[str, NDArray[Any]]

SUFFIXES = (".npy", ".npz", ".json", *FORMATS)


def _by_name(nest: Any) -> dict[str, Any]:
    """The leaves of `nest`, under names that are distinct and fit for a file."""
    leaves: dict[str, Any] = {}
    for keys, leaf in _leaves(nest, ()):
        name = ".".join(keys) if keys and not keys[0].isdigit() else "_".join(("result", *keys))
        name = re.sub(r"[^\w.-]", "_", name) or "_"
        while name.casefold() in map(str.casefold, leaves):
            name += "_"
        leaves[name] = leaf
    return leaves


def result_names(template: Any) -> dict[int, str]:
    return {x.position: name for name, x in _by_name(template).items() if isinstance(x, Leaf)}


def named_results(nest: Any, only: str | None) -> Results:
    arrays = {name: np.asarray(x) for name, x in _by_name(nest).items()}
    # NumPy's files cannot record bfloat16, and float32 holds it exactly.
    results = {k: x.astype(np.float32) if is_bfloat16(x.dtype) else x for k, x in arrays.items()}
    if only is not None and only not in results:
        raise InputError(f"there is no result '{only}'; there are {', '.join(results)}")
    if not results:
        raise InputError("the program gives no result")
    return results if only is None else {only: results[only]}


def _leaves(nest: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    nest = nest.tensor if isinstance(nest, Typed) else nest
    if (children := children_of(nest)) is not None:
        for key, child in zip(getattr(nest, "_fields", children), children.values()):
            yield from _leaves(child, (*keys, str(key)))
    elif nest is not None:
        yield keys, nest


def lossless_suffix(results: Results, source: "Picture | None") -> str:
    first, *others = results.values()
    if others:
        return ".npz"
    layouts = possible_layouts(first.shape) if first.size else []
    is_deep_grey = first.dtype == np.uint16 and all(
        size_of("C", layout, first.shape) == 1 for layout in layouts
    )
    is_image = layouts and (first.dtype in (np.uint8, np.bool) or is_deep_grey)
    return ".png" if source and is_image else ".npy"


def encoded(
    nest: Any, path: Path, options: Namespace, source: "Picture | None"
) -> dict[Path, bytes]:
    """The files to write. If a file holds only one result, `out.png` may become `out.NAME.png`."""
    suffix, results = path.suffix.lower(), named_results(nest, options.result)
    if suffix == ".json":
        return {path: encoded_json(nest if options.result is None else results[options.result])}
    if suffix == ".npz":
        return {path: _archive(results)}
    return {
        path.with_stem(f"{path.stem}.{name}") if len(results) > 1 else path: (
            _npy(x) if suffix == ".npy" else encoded_image(name, x, suffix, options, source)
        )
        for name, x in results.items()
    }


def _npy(x: NDArray[Any]) -> bytes:
    np.save(stream := io.BytesIO(), np.asarray(x, order="C"), allow_pickle=False)
    return stream.getvalue()


def _archive(results: Results) -> bytes:
    # numpy.savez takes names as keywords, so it cannot save one named 'file' or 'allow_pickle'.
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, x in results.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), _npy(x))
    return stream.getvalue()
