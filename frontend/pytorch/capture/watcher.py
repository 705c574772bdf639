"""Watches the Python functions that a model runs, for effects that no graph records."""

import dis
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any

from torch.overrides import TorchFunctionMode

from torchloom.frontend.pytorch.capture.generators import PrivateGenerators, is_generator, state_of
from torchloom.frontend.pytorch.capture.python_state import Snapshot
from torchloom.frontend.pytorch.capture.stand_ins import is_python_subclass
from torchloom.frontend.pytorch.terms import Place

# Functions that read entropy from the system. NumPy seeds a new generator through the first.
_ENTROPY = random.SystemRandom.getrandbits.__code__, random.SystemRandom.random.__code__


@contextmanager
def _tracing_calls(function: Any) -> Iterator[None]:
    previous = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(previous)


class _Paused(TorchFunctionMode):
    """Stops watching within calls of torch, which take most of the time and run no user code."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _tracing_calls(None):
            return func(*args, **kwargs or {})


class Watcher:
    """Records what each called function can reach: its arguments, and the globals that it names."""

    def __init__(self, model: Any, is_users: Callable[[str], bool], quantile: float | None) -> None:
        self.sees_classes = False  # Some code can reach a subclass of `Tensor`.
        self.names: set[Any] = set()  # every name and string constant in the code that ran
        self.private = PrivateGenerators(quantile)
        self.uses_entropy = self.is_unseeded = False
        self._is_users = is_users
        self.functions: dict[CodeType, dict[str, Any]] = {}  # with their globals
        self._generators: dict[int, tuple[Any, str]] = {}
        self.snapshot = Snapshot(model, self._meet)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self.private.in_place(), _Paused(), _tracing_calls(self._on_call):
            yield

    def drawn_generators(self) -> list[Any]:
        """The generators that were used, other than the private ones."""
        return [x for x, state in self._generators.values() if state_of(x) != state]

    def line_of_draw(self) -> Place | None:
        """The first line of the model with "rand" or "rng" in a name."""
        for code in self.functions:
            for x in dis.get_instructions(code):
                is_named = isinstance(x.argval, str) and ("rand" in x.argval or "rng" in x.argval)
                if is_named and x.positions and x.positions.lineno:
                    return code.co_filename, x.positions.lineno
        return None

    def _on_call(self, frame: FrameType, *_: Any) -> None:
        code = frame.f_code
        if code in _ENTROPY:
            self.uses_entropy = True
            # A `RandomState` takes entropy even if it then gets a seed.
            self.is_unseeded |= (
                not frame.f_back or "RandomState" not in frame.f_back.f_code.co_names
            )
        elif self._is_users(code.co_filename) and code.co_name != "<module>":
            if frame.f_globals.get("__name__", "").startswith("torchvision.tv_tensors"):
                return  # The classes' own methods treat them as any tensor.
            for x in frame.f_locals.values():
                self.snapshot.add(x)
            if code not in self.functions:
                self.functions[code] = frame.f_globals
                self.names.update(code.co_names, (x for x in code.co_consts if isinstance(x, str)))
                self._follow_names(frame.f_globals, code.co_names)
                self._follow_names(dict(frame.f_locals), (*frame.f_locals, *code.co_names))
                # A function may import what it uses.
                self._follow_names({n: sys.modules.get(n) for n in code.co_names}, code.co_names)

    def _follow_names(
        self, variables: dict[str, Any], names: tuple[str, ...], depth: int = 3
    ) -> None:
        """Snapshots the variables that `names` refer to, also within modules: `tv_tensors.Mask`."""
        self.snapshot.add_globals(variables)
        for x in (variables[name] for name in names if name in variables):
            if not isinstance(x, ModuleType):
                self.snapshot.add(x)
            elif depth and vars(x) is not variables and not _is_known(x):
                self._follow_names(vars(x), names, depth - 1)

    def _meet(self, x: Any) -> None:
        self.sees_classes |= is_python_subclass(x)
        if is_generator(x) and id(x) not in self._generators:
            self._generators[id(x)] = x, state_of(x)


def _is_known(module: ModuleType) -> bool:
    """Whether it needs no watching: it has no cache of a model's, and we replace its generator."""
    return module.__name__.partition(".")[0] in ("numpy", "random", "sys", "torch")
