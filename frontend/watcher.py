"""Watches which Python functions a model runs, for what they do that no graph records."""

import dis
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from torch.overrides import TorchFunctionMode

from torchloom.frontend.generators import has_moved, is_generator, set_state, state_of
from torchloom.frontend.python_state import Snapshot
from torchloom.frontend.stand_ins import is_python_subclass
from torchloom.frontend.terms import Place

# NumPy seeds a new generator through the first.
_ENTROPY = random.SystemRandom.getrandbits.__code__, random.SystemRandom.random.__code__


class Draw(NamedTuple):
    generator: Any  # None for the system's entropy
    place: Place | None


@contextmanager
def _tracing_calls(function: Any) -> Iterator[None]:
    previous = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(previous)


class _Paused(TorchFunctionMode):
    """Within a call of torch there is nothing to see, and nearly all of a trace's time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _tracing_calls(None):
            return func(*args, **kwargs or {})


class Watcher:
    """Each function that starts shows what it can reach: its arguments and the globals it names."""

    def __init__(self, model: Any, is_users: Callable[[str], bool]) -> None:
        self.sees_classes = False  # Some code names a subclass of `Tensor`.
        self.draws: list[Draw] = []
        self._is_users = is_users
        self._functions: set[CodeType] = set()
        self._code: CodeType | None = None
        self._generators: dict[int, tuple[Any, Any, CodeType | None]] = {}
        self._snapshot = Snapshot(model, self._meet)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with _Paused(), _tracing_calls(self._on_call):
            yield

    def restore(self) -> None:
        """Leaves objects and generators as they were, and notes which of those were drawn from."""
        self._snapshot.restore()
        for generator, state, code in self._generators.values():
            if has_moved(generator, state):
                self.draws.append(Draw(generator, _line_of_draw(code)))
                set_state(generator, state)

    def _on_call(self, frame: FrameType, *_: Any) -> None:
        code = frame.f_code
        if code in _ENTROPY:
            self.draws.append(Draw(None, _line_of_draw(self._code)))
        elif self._is_users(code.co_filename) and code.co_name != "<module>":
            self._code = code
            for x in frame.f_locals.values():
                self._snapshot.add(x)
            if code not in self._functions:
                self._functions.add(code)
                self._follow_names(frame.f_globals, code.co_names)
                self._follow_names(dict(frame.f_locals), (*frame.f_locals, *code.co_names))
                # A function may import what it uses.
                self._follow_names({n: sys.modules.get(n) for n in code.co_names}, code.co_names)

    def _follow_names(
        self, variables: dict[str, Any], names: tuple[str, ...], depth: int = 3
    ) -> None:
        """Through modules too, as in `np.random.rand`."""
        self._snapshot.add_globals(variables)
        for x in (variables[name] for name in names if name in variables):
            self.sees_classes |= is_python_subclass(x) and variables.get("__name__") != x.__module__
            if not isinstance(x, ModuleType):
                self._snapshot.add(x)
            elif (
                depth
                and vars(x) is not variables
                and x.__name__.partition(".")[0] not in ("torch", "sys")
            ):
                self._follow_names(vars(x), names, depth - 1)

    def _meet(self, x: Any) -> None:
        if is_generator(x) and id(x) not in self._generators:
            self._generators[id(x)] = x, state_of(x), self._code


def _line_of_draw(code: CodeType | None) -> Place | None:
    """The first in a function that has a word for randomness, or else where the function starts."""
    if code is None:
        return None
    named = (
        x for x in dis.get_instructions(code) if "rand" in str(x.argval) or "rng" in str(x.argval)
    )
    line = next((x.positions.lineno for x in named if x.positions), None)
    return code.co_filename, line or code.co_firstlineno
