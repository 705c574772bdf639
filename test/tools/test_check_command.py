import numpy as np
import pytest
import torch
from model_files import export

import torchloom
from torchloom.lowering.llvm.instructions import emits


class Model(torch.nn.Module):
    def forward(self, x, shift, *, gain):
        return {"y": (x * gain + shift).relu(), "none": None}


@pytest.fixture
def model(command):
    sizes = {"x": {0: torch.export.Dim("rows", max=20)}, "shift": None, "gain": None}
    export(Model(), torch.ones(4, 3), 0.25, kwargs={"gain": torch.ones(3)}, dynamic_shapes=sizes)


def test_inputs_are_given_or_random(command, model):
    np.save("gain.npy", np.float32([1, -2, 3]))
    first, *_, last = command("check m.pt2 gain=gain.npy --shape 5x3").splitlines()
    assert first == "checking with x = random float32[5, 3], gain = float32[3]"
    assert last == "native code: equal to eager"


def test_sizes_that_do_not_fit_are_not_blamed_on_a_pass(command, model):
    said = command("check m.pt2", 1)
    assert "--shape" in said and "differs" not in said
    assert "--shape says [5, 4]" in command("check m.pt2 --shape x=5x4", 1)


def test_a_fault_is_traced_to_its_line_and_stays_in_a_saved_file(command, model, monkeypatch):
    torchloom.compile("m.pt2").save("right.loom")
    with monkeypatch.context() as patch:
        patch.setitem(emits, "arith.maximumf", lambda w, op, a, b: a)
        said = command("check m.pt2 --shape 5x3", 1)
        assert (
            said
            == command("check m.pt2 --shape 5x3", 1)
            != command("check m.pt2 --shape 5x3 --seed 1", 1)
        )
        assert f"{__file__}:{Model.forward.__code__.co_firstlineno + 1}: error: " in said
        torchloom.compile("m.pt2").save("wrong.loom")
    assert command("check right.loom --shape 5x3").endswith("saved code: equal to eager\n")
    assert "wrong.loom: error: its code differs" in command("check wrong.loom --shape 5x3", 1)
