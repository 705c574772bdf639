import warnings

import pytest
import torch

from torchloom.program import Program


@pytest.fixture
def calls(monkeypatch):
    """The programs that a fresh `torch.compile` calls. An unexpected fall back to eager fails."""
    torch.compiler.reset()
    torch.manual_seed(0)
    called, call = [], Program.__call__

    def counted(self, *args):
        result = call(self, *args)
        called.append(self)
        return result

    monkeypatch.setattr(Program, "__call__", counted)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torchloom")
        yield called
