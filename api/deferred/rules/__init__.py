"""A rule for each torch function that can be recorded. Importing a family registers its rules."""

from torchloom.deferred.rules import (  # noqa: F401
    copies,
    elementwise,
    factories,
    filters,
    indexing,
    products,
    reductions,
    viewing,
)
from torchloom.deferred.rules.registry import RULES, Rule, either, getters, if_large, methods, never

__all__ = ["METADATA", "RULES", "STARTING_SMALL", "Rule"]

METADATA = frozenset(
    [
        *getters("shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad", "grad_fn"),
        *getters("is_cpu", "is_cuda", "is_meta", "is_sparse", "is_quantized", "is_nested"),
        *getters("is_leaf", "itemsize", "nbytes"),
        *methods("size", "dim", "ndimension", "nelement", "stride", "storage_offset", "__len__"),
        *methods("is_contiguous", "element_size"),
        *either("numel", "is_floating_point", "is_complex", "is_signed", "get_device"),
    ]
)
"""What a placeholder answers by itself."""
STARTING_SMALL = frozenset(x for x, rule in RULES.items() if rule.starts not in (never, if_large))
"""The functions that may be recorded although all of their tensors are small."""
