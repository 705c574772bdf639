"""What we learn of a model while it is traced, beyond its graph."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from torchloom.base.torch_exports import shapes_of
from torchloom.frontend.pytorch.capture.float_formulas import FloatFindings
from torchloom.frontend.pytorch.capture.guards import Guard
from torchloom.frontend.pytorch.capture.routes import Answer
from torchloom.frontend.pytorch.capture.views import deciding_layouts, view_guards
from torchloom.frontend.pytorch.size_search import Limits
from torchloom.frontend.pytorch.terms import Place


def user_inputs(program: ExportedProgram) -> list[fx.Node]:
    """A placeholder for each leaf of the arguments."""
    nodes = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
    return [node for node, spec in nodes if spec.kind == InputKind.USER_INPUT]


class Branch(NamedTuple):
    """A branch on sizes that a trace passed."""

    is_on_data: bool
    number: int  # of its answer if so, and else of its guard
    place: Place | None


@dataclass
class Findings:
    """In the templates, a `Leaf` counts all of export's leaves, constants included."""

    guards: list[Guard] = field(default_factory=list)
    guards_of_ops: set[Any] = field(default_factory=set)  # the facts that only ops tested
    ranges_from_ops: dict[Any, Limits] = field(default_factory=dict)  # of the sizes from data
    waiver: Any = sympy.false  # under which a call needs no guard, and no check of recorded sizes
    arguments: Any = None  # a template, by parameter; None if the user exported the model
    result: Any = None
    # the result's template when the first tensor has its other allowed class
    other_result: Any = None
    laid_out: Sequence[int] = ()  # the leaves whose layout decides what a write does
    # a file's guards that only come from its ops' choice of layouts
    layout_questions: Sequence[Any] = ()
    ordered: Sequence[str] = ()  # the names of the mappings whose key order changes the graph
    floats: FloatFindings = field(default_factory=FloatFindings)
    answers: list[Answer] = field(default_factory=list)
    other_sides: dict[Branch, ExportedProgram] = field(default_factory=dict)
    omitted: dict[Branch, str] = field(default_factory=dict)  # why a branch has no other side
    is_small: bool = False  # Only a call with a size of 0 or 1 needs this trace.

    @property
    def branches(self) -> list[Branch]:
        """In the order in which the model met them."""
        on_data = [(x.after, Branch(True, n, x.place)) for n, x in enumerate(self.answers)]
        guards = enumerate(self.guards)
        on_inputs = [(n, Branch(False, n, x.place)) for n, x in guards if x.is_branch]
        return [branch for _, branch in sorted([*on_data, *on_inputs], key=lambda x: x[0])]

    def add_views(self, program: ExportedProgram) -> None:
        deciding = deciding_layouts(program.graph)
        self.guards += view_guards(deciding, shapes_of(program))
        self.laid_out = [n for n, node in enumerate(user_inputs(program)) if node in deciding]

    def attach_to(self, program: ExportedProgram) -> ExportedProgram:
        vars(program)[__name__] = self
        return program

    @staticmethod
    def are_on(program: ExportedProgram) -> bool:
        return __name__ in vars(program)

    @staticmethod
    def of(program: ExportedProgram) -> "Findings":
        found: Findings = vars(program)[__name__]
        return found
