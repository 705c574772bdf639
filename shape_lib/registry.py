"""Tables of functions by name, such as the interpreter's. Torch ops have records in `ops.py`."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Registry(dict[str, Callable[..., Any]]):
    """Maps op names to functions. Use it as a decorator: `@table("add", "sub")`."""

    def __call__(self, *names: str) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            for name in names:
                if self.setdefault(name, function) is not function:
                    raise ValueError(f"'{name}' is registered twice")
            return function

        return register


def import_families(package: str) -> None:
    """Imports every module of `package`, so that a new family of ops is just a new file."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")
