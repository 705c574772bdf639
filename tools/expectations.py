"""`--verify-diagnostics`: matches errors with the input's `expected-error` comments."""

import re
from collections.abc import Iterator, Sequence

from torchloom.base.errors import Diagnostic

_EXPECTATION = re.compile(
    r"expected-(?P<kind>error|warning|note|remark)(?P<regex>-re)?\s*"
    r"(?:@(?P<where>[+-]\d+|above|below|unknown))?\s*\{\{(?P<text>.*)\}\}"
)


def _pattern(text: str, has_regexes: bool) -> str:
    parts = re.split(r"\{\{(.*?)\}\}", text) if has_regexes else [text]
    return "".join(part if n % 2 else re.escape(part) for n, part in enumerate(parts))


def _expected_line(lines: Sequence[str], number: int, where: str | None) -> int:
    if where not in ("above", "below"):
        return 0 if where == "unknown" else number + int(where or 0)
    step = 1 if where == "below" else -1
    number += step
    while 0 < number <= len(lines) and _EXPECTATION.search(lines[number - 1]):
        number += step
    return number


def mismatches(text: str, name: str, actual: Sequence[Diagnostic]) -> Iterator[Diagnostic]:
    """The errors that were not expected, and the expectations that were not met."""
    lines, unmatched = text.split("\n"), list(actual)
    for number, line in enumerate(lines, 1):
        if not (match := _EXPECTATION.search(line)):
            continue
        expected_line = _expected_line(lines, number, match["where"])
        pattern = _pattern(match["text"], bool(match["regex"]))
        try:
            hits = [
                d for d in unmatched if d.line == expected_line and re.search(pattern, d.message)
            ]
        except re.error as error:
            yield Diagnostic(
                f"invalid regular expression: {error}", name, number, match.start() + 1
            )
            continue
        if hits and match["kind"] == "error":
            unmatched.remove(hits[0])
        else:
            message = f'expected {match["kind"]} "{match["text"]}" was not produced'
            yield Diagnostic(message, name, number, match.start() + 1)
    for diagnostic in unmatched:
        yield diagnostic._replace(message=f"unexpected error: {diagnostic.message}")
