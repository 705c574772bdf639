"""An explanation for a terminal."""

from collections.abc import Iterator, Sequence

from torchloom.tools.explanation.explanation import (
    BUFFER_COLUMNS,
    Explanation,
    columns_of,
    in_milliseconds,
)
from torchloom.tools.explanation.origins import by_line
from torchloom.tools.messages import counted, printable


def as_text(explanation: Explanation) -> str:
    return "\n".join(printable(line.replace("\n", " ").rstrip()) for line in _lines(explanation))


def _lines(explanation: Explanation) -> Iterator[str]:
    graph, total = explanation.graph, explanation.seconds
    yield f"Signature of {explanation.name}"
    yield from _table(
        [("in", node.name, node.type) for node in graph.inputs]
        + [("out", node.name, node.type) for node in graph.outputs]
    )
    if explanation.assumptions:
        yield from ("", "Assumptions", *(f"  {text}" for text in explanation.assumptions))
    if explanation.in_floats is not None:
        yield from ("", "In floats", f"  {explanation.floats}", *_table(explanation.in_floats))
    yield ""
    yield counted(len(graph.calls), "kernel") + f", {in_milliseconds(total)}" * bool(total)
    yield f"  {explanation.timing}"
    if explanation.legend:
        yield f"  {explanation.legend}"
    for call in graph.calls:
        share = f"{(call.seconds or 0) / total:.0%}" if total else ""
        title = f"{call.number:>4} {call.kind}" + f" -> {call.type}" * bool(call.type)
        yield f"{title:<50} {in_milliseconds(call.seconds):>12} {share:>4}"
        rows = [(at.place, names, at.code) for names, at in by_line(explanation.origins[call])]
        yield from (f"     {line}" for line in _table(rows))
        yield from (f"       plan: {plan}" for plan in call.plans)
    yield ""
    yield "Memory"
    yield f"  {explanation.memory}"
    yield from _table([BUFFER_COLUMNS, *map(columns_of, graph.buffers)] if graph.buffers else [])


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ("  " + "  ".join(map(str.ljust, row, widths)) for row in rows)
