"""Lowerings from the torch dialect to linalg on tensors, one module for each family of ops.

A lowering takes the builder, what the op's shape rule returned, and then the op's arguments in
schema order. The rule has checked them. Of several results, an unused one after the first is None.
"""

from torchloom.shape_lib.ops import Registrar
from torchloom.shape_lib.registry import import_families
from torchloom.shape_lib.rules import OPS

__all__ = ["OPS", "lowers", "lowers_for_gpu"]

lowers = Registrar("lowering")
lowers_for_gpu = Registrar("gpu_lowering")
import_families(__name__)
