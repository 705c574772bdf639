"""Names parts of an exported graph as the user would: lines, sizes and data-dependent numbers."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import torch
from torch import fx

from torchloom.base.torch_internals import magic_methods
from torchloom.base.torch_numbers import depends_on_data
from torchloom.frontend.pytorch.operators import SIZE_ARITHMETIC, op_name_of

Place = tuple[str, int]  # a file and a line

_FRAME = re.compile(r'File "(.*)", line (\d+), in')
_LIBRARY_FILE = re.compile(r"[/\\](torch[/\\](nn|fx|_)|capture[/\\]tracing\.py)")
_OPERATORS = magic_methods | {"and_": "{} and {}", "or_": "{} or {}", "sym_not": "not {}"}
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


def as_stack_trace(place: Place) -> str:
    return 'File "{}", line {}, in'.format(*place)


def line_in(stack_trace: str | None) -> Place | None:
    """The innermost frame that is the model's own. The paths may be another machine's."""
    frames = [(file, int(n)) for file, n in _FRAME.findall(stack_trace or "")]
    own = [frame for frame in frames if not _LIBRARY_FILE.search(frame[0])] or frames
    return own[-1] if own else None


def mark_new_nodes(graph: fx.Graph, place: Place) -> None:
    """Gives that line to the nodes at the end of the graph that have none from us."""
    for node in reversed(graph.nodes):
        if node.op == "placeholder" or node.meta.get("is_placed"):
            break
        node.meta |= {"is_placed": True, "stack_trace": as_stack_trace(place)}


def source_line(node: fx.Node) -> Place | None:
    return line_in(node.meta.get("stack_trace"))


def with_python_sizes(text: str) -> str:
    return re.sub(r"\.size\(\)\[(\d+)\]", r".size(\1)", text)


class Terms:
    """`names` has the user's name for each argument, by export's."""

    def __init__(self, names: Mapping[Any, str]) -> None:
        self._names = names
        self._results: dict[fx.Node, str] = {}
        self._uses: Counter[str] = Counter()

    def of(self, x: Any, is_operand: bool = False) -> str:
        """A number or a condition, as Python."""
        if isinstance(x, list | tuple):
            return f"[{', '.join(map(self.of, x))}]"
        if not isinstance(x, fx.Node):
            return repr(x)
        target = op_name_of(x.target)
        if x.op == "placeholder":
            return self._names.get(x.name, x.name)
        if target == "sym_size.int":
            return f"{self.of(x.args[0])}.size({x.args[1]})"
        if target == "sym_numel":
            return f"{self.of(x.args[0])}.numel()"
        if x.target not in SIZE_ARITHMETIC:
            return self._result(x)
        if target not in _OPERATORS:
            return f"{target.lstrip('_').removeprefix('sym_')}({', '.join(map(self.of, x.args))})"
        is_comparison = isinstance(x.meta.get("val"), bool | torch.SymBool) and "_" not in target
        text = _OPERATORS[target].format(*(self.of(a, not is_comparison) for a in x.args))
        return f"({text})" if is_operand else text

    def _result(self, node: fx.Node) -> str:
        """A name such as `<item() at model.py:3>`. Later calls on that line are numbered."""
        if node not in self._results:
            is_part = op_name_of(node.target) == "getitem"
            name = op_name_of((node.all_input_nodes[0] if is_part else node).target)
            name = {"_local_scalar_dense": "item"}.get(name, name.partition(".")[0])
            place = source_line(node)
            at = f" at {PurePath(place[0]).name}:{place[1]}" if place else ""
            self._uses[name + at] += 1
            number = f" #{uses}" if (uses := self._uses[name + at]) > 1 else ""
            self._results[node] = f"<{name}(){number}{at}>"
        return self._results[node]

    def of_data_symbols(self, graph: fx.Graph) -> dict[str, str]:
        """Export's symbols for what depends on data, such as `u0`, by the op that gives each."""
        terms: dict[str, str] = {}
        for node in graph.nodes:
            example = node.meta.get("val")
            sizes = enumerate(example.shape) if isinstance(example, torch.Tensor) else ()
            for suffix, x in [("", example), *((f".size({n})", size) for n, size in sizes)]:
                is_from_data = isinstance(x, _SYMBOLIC) and depends_on_data(x)
                if is_from_data and str(x) not in terms:
                    terms[str(x)] = self.of(node) + suffix
        return terms
