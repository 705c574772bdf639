"""The ops `quantized_decomposed`, which PyTorch defines only once a private module is imported."""

import sys
from contextlib import suppress
from importlib import import_module

_DEFINERS = ("torch.ao.quantization.fx._decomposed", "torchao.quantization.pt2e.quantize_pt2e")


def registers_quantized_ops() -> bool:
    """Registers them, unless that is done already or no installed module can."""
    for name in () if any(name in sys.modules for name in _DEFINERS) else _DEFINERS:
        with suppress(ImportError):
            import_module(name)
            return True
    return False
