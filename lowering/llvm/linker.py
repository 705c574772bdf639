"""Joins ELF object files into one, as `ld -r` does. A compile needs no tools but LLVM's library.

It reads only what LLVM writes for our targets: 64 bits, little-endian, relocations with addends.
"""

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

_HEADER = struct.Struct("<40sQ12sHH")  # the start; where the sections are, how many, their names
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")
_SIZES = struct.pack("<IHHHH", 0, _HEADER.size, 0, 0, _SECTION.size)
_SYMBOLS, _STRINGS, _RELOCATIONS, _ZEROS = 2, 3, 4, 8  # kinds of section
_SECTION_SYMBOL, _FILE_SYMBOL = 3, 4
_UNDEFINED = 0

Renaming = Callable[[str], str]


class _Header(NamedTuple):
    name: int
    kind: int
    flags: int = 0
    address: int = 0
    offset: int = 0
    size: int = 0
    link: int = 0
    info: int = 0
    alignment: int = 8
    entry_size: int = 0


@dataclass(eq=False)
class _Symbol:
    name: str
    info: int = 0
    visibility: int = 0
    section: int = _UNDEFINED
    offset: int = 0
    size: int = 0

    @property
    def is_local(self) -> bool:
        return self.info >> 4 == 0


@dataclass
class _Section:
    number: int
    header: _Header
    data: bytearray = field(default_factory=bytearray)
    relocations: list[tuple[int, int, _Symbol, int]] = field(default_factory=list)

    def append(self, data: bytes, alignment: int) -> int:
        """Gives the offset at which `data` now is."""
        self.header = self.header._replace(alignment=max(self.header.alignment, alignment))
        return _append(self.data, data, alignment)


def link(objects: Iterable[tuple[bytes, Renaming]]) -> bytes:
    """One object file for several, whose symbols are first renamed."""
    linker = _Linker()
    for data, rename in objects:
        linker.add(data, rename)
    return linker.write()


class _Linker:
    def __init__(self) -> None:
        self.start = b""
        self.sections: dict[str, _Section] = {}
        self.locals, self.globals = [_Symbol("")], dict[str, _Symbol]()

    def add(self, data: bytes, rename: Renaming) -> None:
        self.start, at, _, count, names = _HEADER.unpack_from(data)
        headers = list(map(_Header._make, _SECTION.iter_unpack(data[at:][: count * _SECTION.size])))
        contents = [
            bytes(h.size) if h.kind == _ZEROS else data[h.offset : h.offset + h.size]
            for h in headers
        ]
        places: dict[int, tuple[_Section, int]] = {}
        for n, header in enumerate(headers):
            if header.kind not in (0, _SYMBOLS, _STRINGS, _RELOCATIONS):
                name = _string(contents[names], header.name)
                section = self.sections.setdefault(name, _Section(len(self.sections) + 1, header))
                places[n] = section, section.append(contents[n], header.alignment)
        [table] = (n for n, header in enumerate(headers) if header.kind == _SYMBOLS)
        symbols = []
        for label, info, visibility, n, offset, size in _SYMBOL.iter_unpack(contents[table]):
            name = rename(_string(contents[headers[table].link], label))
            number, start = (places[n][0].number, places[n][1]) if n in places else (n, 0)
            # A section's start is now a place within it, so its symbol becomes a plain label.
            info = 0 if info == _SECTION_SYMBOL else info
            symbols.append(
                self._keep(_Symbol(name, info, visibility, number, start + offset, size))
            )
        for header, entries in zip(headers, contents):
            if header.kind == _RELOCATIONS:
                section, start = places[header.info]
                for offset, kind, n, addend in _RELOCATION.iter_unpack(entries):
                    section.relocations.append((start + offset, kind, symbols[n], addend))

    def _keep(self, symbol: _Symbol) -> _Symbol:
        """The result's entry for `symbol`. A definition fills in the entry of earlier uses."""
        if not symbol.is_local:
            known = self.globals.setdefault(symbol.name, symbol)
            if symbol.section != _UNDEFINED:
                vars(known).update(vars(symbol))
            return known
        if symbol.section == _UNDEFINED or symbol.info == _FILE_SYMBOL:
            return self.locals[0]
        self.locals.append(symbol)
        return symbol

    def write(self) -> bytes:
        file, strings, headers = bytearray(_HEADER.size), bytearray(1), [_Header(0, 0, alignment=0)]

        def string(text: str) -> int:
            return _append(strings, text.encode() + b"\0", 1) if text else 0

        def add(header: _Header, data: bytes | bytearray) -> None:
            offset = _append(file, data, header.alignment)
            headers.append(header._replace(offset=offset, size=len(data)))

        for name, section in self.sections.items():
            add(section.header._replace(name=string(name)), section.data)
        numbers = {x: n for n, x in enumerate((*self.locals, *self.globals.values()))}
        table = len(headers)
        header = _Header(string(".symtab"), _SYMBOLS, link=table + 1, info=len(self.locals))
        rows = (
            (string(x.name), x.info, x.visibility, x.section, x.offset, x.size) for x in numbers
        )
        add(header._replace(entry_size=_SYMBOL.size), b"".join(_SYMBOL.pack(*row) for row in rows))
        relocated = {string(f".rela{k}"): x for k, x in self.sections.items() if x.relocations}
        add(_Header(string(".strtab"), _STRINGS), strings)
        for label, section in relocated.items():
            header = _Header(label, _RELOCATIONS, link=table, info=section.number)
            entries = (
                _RELOCATION.pack(offset, kind, numbers[symbol], addend)
                for offset, kind, symbol, addend in section.relocations
            )
            add(header._replace(entry_size=_RELOCATION.size), b"".join(entries))
        at = _append(file, b"".join(_SECTION.pack(*header) for header in headers), 8)
        _HEADER.pack_into(file, 0, self.start, at, _SIZES, len(headers), table + 1)
        return bytes(file)


def _append(buffer: bytearray, data: bytes | bytearray, alignment: int) -> int:
    buffer += bytes(-len(buffer) % max(alignment, 1)) + data
    return len(buffer) - len(data)


def _string(table: bytes, start: int) -> str:
    return table[start : table.index(0, start)].decode()
