"""Ops that are defined by other ops, one module for each family.

A decomposition takes an `Ops` and then the op's arguments, as a shape rule does. It serves as that
rule too: run on an `Ops` that only infers, it gives the result's shape and checks the arguments.
"""

from torchloom.shape_lib.ops import Registrar
from torchloom.shape_lib.registry import import_families
from torchloom.shape_lib.rules import OPS

__all__ = ["OPS", "decomposes", "decomposes_for_gpu"]

decomposes = Registrar("decomposition")
decomposes_for_gpu = Registrar("gpu_decomposition")
import_families(__name__)
