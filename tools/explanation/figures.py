"""The graph and the arena as SVG."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from torchloom.tools.explanation.call_graph import Call, CallGraph, Node
from torchloom.tools.explanation.explanation import Explanation, in_bytes
from torchloom.tools.explanation.markup import tag

# Lengths in pixels, and then how much monospace text fits in a box.
_WIDTH, _LINE, _PADDING, _GAP, _LANE, _BEND = 330, 16, 10, 20, 12, 6
_COLUMNS, _MAX_LINES = 42, 4
_CHART_WIDTH, _CHART_HEIGHT, _MARGIN = 1000, 220, 76


def graph(explanation: Explanation) -> Element:
    """Kernels from top to bottom, in running order. An edge that skips some runs down the side."""
    graph = explanation.graph
    boxes, spans, top = [], {}, 1
    returned = {source for node in graph.outputs for source in node.sources}
    calls = [call for call in graph.calls if not call.is_table or call in returned]
    for node in (*graph.inputs, *calls, *graph.outputs):
        lines = _lines(explanation, node)
        height = _LINE * (len(lines) + 1) + _PADDING
        boxes.append(_box(node, lines, top, height))
        spans[node] = top, top + height
        top += height + _GAP
    lanes: list[int] = []
    edges = list(_edges(spans, lanes))
    width = _WIDTH + _LANE * (len(lanes) + 2)
    head = tag("path.head", d="M0 0 L6 3 L0 6 z")
    marker = tag("marker", head, id="head", refX=6, refY=3, markerWidth=6, markerHeight=6)
    marker.attrib |= {"orient": "auto", "markerUnits": "userSpaceOnUse"}
    return tag("svg", marker, *edges, *boxes, width=width, viewBox=f"-1 0 {width} {top - _GAP + 1}")


def _lines(explanation: Explanation, node: Node) -> list[str]:
    text = node.type
    if isinstance(node, Call):
        text = ", ".join(map(str, explanation.origins[node]))
    return textwrap.wrap(text, _COLUMNS, max_lines=_MAX_LINES, placeholder=" …")


def _box(node: Node, lines: list[str], top: int, height: int) -> Element:
    title, aside = (
        (f"{node.number} {node.kind}", node.type) if isinstance(node, Call) else (node.name, "")
    )
    parts = [
        tag("title", f"{node.name}: {node.type}"),
        tag("rect", y=top, width=_WIDTH, height=height, rx=5),
        tag("text.name", _shortened(title, _COLUMNS), x=_PADDING, y=top + _LINE + 1),
        tag(
            "text.aside",
            _shortened(aside, _COLUMNS - len(title)),
            x=_WIDTH - _PADDING,
            y=top + _LINE + 1,
        ),
        *(tag("text", line, x=_PADDING, y=top + _LINE * n + 1) for n, line in enumerate(lines, 2)),
    ]
    if isinstance(node, Call):
        return tag(f"a.{node.kind}", *parts, href=f"#kernel-{node.number}")
    return tag("g.boundary", *parts)


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def _edges(spans: dict[Node, tuple[int, int]], lanes: list[int]) -> Iterator[Element]:
    """The arrows. `lanes` records how far down each vertical lane at the side is occupied."""
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node in spans:
        for source in node.sources:
            readers[source].append(node)
    for node, (_, bottom) in spans.items():
        start, ends = bottom - _PADDING, []
        for top, _ in map(spans.__getitem__, readers[node]):
            if top == bottom + _GAP:
                yield tag("path.edge", d=f"M{_WIDTH // 2} {bottom} V{top}")
            else:
                ends.append(top + _PADDING)
        if ends:
            lane = next((n for n, taken in enumerate(lanes) if taken < start), len(lanes))
            lanes[lane : lane + 1] = [ends[-1]]
            x, r = _WIDTH + _LANE * (lane + 1), _BEND
            for end in ends:
                path = f"M{_WIDTH} {start} H{x} q{r} 0 {r} {r} V{end - r} q0 {r} -{r} {r} H{_WIDTH}"
                yield tag("path.edge", d=path)


def arena(graph: CallGraph) -> Element:
    """Each intermediate as a rectangle, with its lifetime across and its addresses upwards."""
    step, scale = (_CHART_WIDTH - _MARGIN) / len(graph.calls), _CHART_HEIGHT / graph.arena_bytes
    parts = [
        tag("path.axis", d=f"M{_MARGIN} 0 V{_CHART_HEIGHT} H{_CHART_WIDTH}"),
        tag("text.aside", in_bytes(graph.arena_bytes), x=_MARGIN - 6, y=9),
        tag("text.aside", "0", x=_MARGIN - 6, y=_CHART_HEIGHT),
        tag("text.aside", "kernel", x=_MARGIN - 6, y=_CHART_HEIGHT + _LINE),
    ]
    for call in graph.calls[:: len(graph.calls) // 25 + 1]:
        x = _MARGIN + (call.number - 0.5) * step
        parts.append(tag("text.tick", str(call.number), x=x, y=_CHART_HEIGHT + _LINE))
    for buffer in graph.buffers:
        if buffer.offset is not None and buffer.size:
            first = graph.calls[buffer.first - 1]
            rectangle = tag(
                "rect",
                tag("title", f"{in_bytes(buffer.size)}, kernels {buffer.first} to {buffer.last}"),
                x=_MARGIN + (buffer.first - 1) * step,
                y=_CHART_HEIGHT - (buffer.offset + buffer.size) * scale,
                width=(buffer.last - buffer.first + 1) * step,
                height=buffer.size * scale,
            )
            parts.append(tag(f"a.{first.kind}", rectangle, href=f"#kernel-{first.number}"))
    return tag("svg.arena", *parts, viewBox=f"0 -2 {_CHART_WIDTH + 1} {_CHART_HEIGHT + 24}")
