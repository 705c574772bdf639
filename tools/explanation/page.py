"""An explanation as one HTML page, which has no scripts and fetches nothing."""

import os
import re
from collections.abc import Iterable, Iterator
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from torchloom.tools.explanation.call_graph import Call
from torchloom.tools.explanation.explanation import (
    BUFFER_COLUMNS,
    Explanation,
    columns_of,
    in_bytes,
    in_milliseconds,
)
from torchloom.tools.explanation.figures import arena, graph
from torchloom.tools.explanation.markup import tag
from torchloom.tools.explanation.origins import by_line
from torchloom.tools.messages import counted

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_SLOWEST = 6
_LEVELS = {
    "torch": "as imported",
    "linalg": "with loom ops, and constants folded",
    "kernels": "fused into regions",
    "loops": "scheduled, with memory planned",
    "LLVM": "before LLVM's own passes",
}
_FUNCTION = re.compile(r"^(?= *func\.func |define )", re.MULTILINE)


def as_page(explanation: Explanation) -> str:
    name = os.path.basename(explanation.name)
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{name} - torchloom"),
        tag("style", files(__package__).joinpath("page.css").read_text("utf-8")),
    )
    sections: dict[str, Iterable[Element]] = {
        "Signature": [_signature(explanation)],
        **(
            {"Assumptions": [_table(zip(explanation.assumptions))]}
            if explanation.assumptions
            else {}
        ),
        **({} if explanation.in_floats is None else {"Floats": _floats(explanation)}),
        "Time": _time(explanation),
        "Kernels": _kernels(explanation),
        "Memory": _memory(explanation),
        "IR": _levels(explanation),
    }
    links = (tag("a", title, href=f"#{title.lower()}") for title in sections)
    body = tag(
        "body",
        tag("header", tag("h1", name), tag("nav", *links)),
        _totals(explanation),
        *(tag("section", tag("h2", t), *parts, id=t.lower()) for t, parts in sections.items()),
    )
    page = tostring(tag("html", head, body, lang="en"), "unicode", method="html")
    return f"<!DOCTYPE html>\n{page}\n"


def _floats(explanation: Explanation) -> list[Element]:
    return [tag("p", explanation.floats), _table(explanation.in_floats or ())]


def _totals(explanation: Explanation) -> Element:
    graph = explanation.graph
    totals = {
        "time": in_milliseconds(explanation.seconds or None) or "unknown",
        "kernels": str(len(graph.calls)),
        "distinct kernels": str(len({call.name for call in graph.calls})),
        "arena": in_bytes(graph.arena_bytes),
        "weights": in_bytes(graph.constant_bytes),
    }
    return tag("dl", *(tag("div", tag("dt", k), tag("dd", v)) for k, v in totals.items()))


def _table(rows: Iterable[Iterable[str]], *headings: str) -> Element:
    head = [tag("tr", *(tag("th", heading) for heading in headings))] if headings else []
    return tag(
        "table.plain", *head, *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    )


def _signature(explanation: Explanation) -> Element:
    sides = {"in": explanation.graph.inputs, "out": explanation.graph.outputs}
    return _table((side, node.name, node.type) for side, nodes in sides.items() for node in nodes)


def _time(explanation: Explanation) -> Iterator[Element]:
    calls, total = explanation.graph.calls, explanation.seconds
    yield tag("p", explanation.timing)
    if not total:
        return
    slices = (
        tag(
            f"a.{call.kind}",
            href=f"#kernel-{call.number}",
            title=f"{call.number} {call.kind}: {in_milliseconds(call.seconds)}",
            style=f"flex-grow: {(call.seconds or 0) / total * 1000:.3f}",
        )
        for call in calls
    )
    yield tag("div.timeline", *slices)
    shares = dict.fromkeys((call.kind for call in calls), 0.0)
    for call in calls:
        shares[call.kind] += (call.seconds or 0) / total
    yield tag(
        "p.legend", *(tag(f"span.{kind}", f"{kind} {share:.0%}") for kind, share in shares.items())
    )
    links = (
        tag("a", f"{c.number} ({in_milliseconds(c.seconds)})", href=f"#kernel-{c.number}")
        for c in sorted(calls, key=lambda call: -(call.seconds or 0))[:_SLOWEST]
    )
    yield tag("nav", tag("span.type", "Slowest kernels:"), *links)


def _kernels(explanation: Explanation) -> Iterator[Element]:
    calls = explanation.graph.calls
    slowest = max((call.seconds or 0 for call in calls), default=0)
    omitted = " The graph leaves out tables." * any(call.is_table for call in calls)
    yield tag("p", f"In the order in which they run. {explanation.legend}{omitted}")
    yield tag(
        "div.panes",
        tag("div.graph", graph(explanation), tabindex=0),
        tag("div.list", *(_kernel(explanation, call, slowest) for call in calls), tabindex=0),
    )


def _kernel(explanation: Explanation, call: Call, slowest: float) -> Element:
    heading = [
        tag("b", f"{call.number} {call.kind}"),
        tag("span.type", f"{call.type} by @{call.name}"),
    ]
    if call.seconds and slowest:
        bar = tag("i", style=f"width: {call.seconds / slowest:.1%}")
        heading += [tag("span.bar", bar), tag("span.time", in_milliseconds(call.seconds))]
    rows = (
        tag(
            "tr",
            tag("td", names),
            tag("td.place", at.place, title=at.file or ""),
            tag("td", at.code),
        )
        for names, at in by_line(explanation.origins[call])
    )
    return tag(
        f"article.{call.kind}",
        tag("h3", *heading),
        tag("table", *rows),
        *(tag("p.plan", f"plan: {plan}") for plan in call.plans),
        id=f"kernel-{call.number}",
    )


def _memory(explanation: Explanation) -> Iterator[Element]:
    graph = explanation.graph
    yield tag("p", explanation.memory)
    if graph.arena_bytes:
        yield arena(graph)
    if graph.buffers:
        table = _table(map(columns_of, graph.buffers), *BUFFER_COLUMNS)
        yield tag("details", tag("summary", counted(len(graph.buffers), "intermediate")), table)


def _levels(explanation: Explanation) -> Iterator[Element]:
    yield tag("p", "Weights are left out.")
    for level, text in explanation.levels.items():
        lines = counted(text.count("\n"), "line")
        summary = tag("summary", tag("b", level), tag("span", f" {_LEVELS[level]}; {lines}"))
        start, *functions = _FUNCTION.split(text)
        parts = [tag("pre", text)]
        if len(functions) > 1:  # A browser is slow to lay out all of a network's kernels at once.
            parts = [tag("pre", start), *map(_function, functions)]
        yield tag("details", summary, *parts)


def _function(text: str) -> Element:
    return tag("details", tag("summary", text.partition("(")[0].split()[-1]), tag("pre", text))
