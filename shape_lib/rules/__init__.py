"""The shape rules, one module for each family of ops."""

from torchloom.shape_lib.meta import rule as RULES
from torchloom.shape_lib.registry import import_families

import_families(__name__)

__all__ = ["RULES"]
