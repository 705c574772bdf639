"""Ops that are defined by other ops, one module for each family.

A decomposition takes an `Ops` and then the op's arguments, as a shape rule does. It serves as that
rule too: run on an `Ops` that only infers, it gives the result's shape and checks the arguments.
"""

from collections.abc import Callable
from typing import Any

from torchloom.shape_lib.registry import Registry, import_families

Ops = Callable[..., Any]
"""`ops("permute", x, [1, 0])` applies an op to all of its arguments and gives its result."""

decomposes = Registry()
import_families(__name__)
