"""Zip files whose data is aligned, so that a program can use it where it was read to."""

import io
import struct
import zipfile
import zlib
from collections.abc import Mapping
from functools import cached_property
from typing import IO, Any

from torchloom.runtime.memory import ALIGNMENT, aligned_bytes

Data = bytes | memoryview

_HEADER = struct.Struct("<26xHH")  # It ends in the lengths of the name and of the extra fields.
_PADDING = struct.Struct("<HHH")  # an extra field: its kind, its length, and the alignment
_PADDING_KIND = 0xD935  # as in Android's packages


def write_archive(
    file: IO[bytes], compressed: Mapping[str, str | bytes], data: Mapping[str, Data]
) -> None:
    """There are no timestamps, so equal content is an equal file."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, text in compressed.items():
            archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)
        for name, content in data.items():
            info = zipfile.ZipInfo(name)
            gap = -(archive.start_dir + _HEADER.size + len(name) + _PADDING.size) % ALIGNMENT
            info.extra = _PADDING.pack(_PADDING_KIND, 2 + gap, ALIGNMENT) + bytes(gap)
            archive.writestr(info, content)
            info.extra = b""  # The index needs no padding.


class Archive:
    """Reads the whole file into one block. Mapping it would tie the program to the file's fate."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file: Any = file
        self._zip, self._members = (
            zipfile.ZipFile(file, metadata_encoding="utf-8"),
            dict[str, Data](),
        )
        self.names = self._zip.namelist()

    @cached_property
    def _block(self) -> memoryview:
        block = aligned_bytes(self._file.seek(0, io.SEEK_END)).data
        self._file.seek(0)
        return block[: self._file.readinto(block)]

    def read(self, name: str) -> Data:
        if name not in self._members:
            info = self._zip.getinfo(name)
            is_stored = info.compress_type == zipfile.ZIP_STORED
            self._members[name] = self._in_place(info) if is_stored else self._zip.read(info)
        return self._members[name]

    def _in_place(self, info: zipfile.ZipInfo) -> memoryview:
        lengths = _HEADER.unpack_from(self._block, info.header_offset)
        data = self._block[info.header_offset + _HEADER.size + sum(lengths) :][: info.file_size]
        if len(data) != info.file_size or zlib.crc32(data) != info.CRC:
            raise ValueError(f"the checksum of {info.filename} is wrong")
        return data
