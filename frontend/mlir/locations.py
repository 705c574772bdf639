"""The line of Python that a `loc(...)` in MLIR text points at."""

import re

from xdsl.dialects.builtin import FileLineColLoc

from torchloom.dialects.locations import file_location

_ALIAS = re.compile(r"^(#[\w$.]+) *= *loc\((.*)\)", re.MULTILINE)
_PLACE_OR_ALIAS = re.compile(r'"([^"]*)"(?::(\d{1,9}))?|(#[\w$.]+)')
_LIBRARY = re.compile(r"[/\\]torch[/\\]|^<")


class Origins:
    """Resolves locations. xDSL cannot parse ranges, or aliases defined after their use."""

    def __init__(self, text: str) -> None:
        self._aliases: dict[str, FileLineColLoc | None] = {}
        for alias in _ALIAS.finditer(text):
            self._aliases[alias[1]] = self.of(alias[2])

    def of(self, location: str) -> FileLineColLoc | None:
        """The first place outside PyTorch itself. Call sites are listed from the inside out."""
        for file, line, alias in _PLACE_OR_ALIAS.findall(location):
            if line and not _LIBRARY.search(file):
                return file_location(file, int(line))
            if known := self._aliases.get(alias):
                return known
        return None
