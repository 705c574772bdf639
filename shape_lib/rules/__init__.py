"""The shape rules, one module for each family of ops."""

from torchloom.shape_lib.ops import OPS
from torchloom.shape_lib.registry import import_families

import_families(__name__)

__all__ = ["OPS"]
