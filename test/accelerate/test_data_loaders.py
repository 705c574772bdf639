import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

import torchloom
from torchloom.deferred import programs
from torchloom.driver import compilation
from torchloom.runtime.filling import Filler

TRANSFORM = v2.Compose(
    [
        v2.RandomResizedCrop(128, (0.5, 1)),
        v2.RandomHorizontalFlip(),
        v2.ToDtype(torch.float32, True),
    ]
)


class Images(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 16

    def __getitem__(self, n):
        x = self.transform(torch.randint(0, 256, (3, 200 + n, 300 - n), dtype=torch.uint8))
        return x, self.transform.report() if hasattr(self.transform, "report") else ""


def epoch(transform, start_method):
    torch.manual_seed(0)
    loader = DataLoader(Images(transform), 4, num_workers=2, multiprocessing_context=start_method)
    images, reports = zip(*loader)
    return torch.cat(images), reports[-1][-1]


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_give_eagers_batches(start_method):
    fast = torchloom.accelerate(TRANSFORM)
    Images(fast)[0]  # The parent has compiled, and has started its threads.
    images, report = epoch(fast, start_method)
    assert torch.equal(images, epoch(TRANSFORM, "fork")[0])
    assert "Compiled programs" in report


def test_workers_use_one_thread_and_compile_each_program_once(tmp_path, monkeypatch):
    def logged(name, function, describe):
        def wrapper(*args):
            with Path(tmp_path, name).open("a") as log:
                log.write(f"{describe(*args)}\n")
            return function(*args)

        return wrapper

    monkeypatch.setenv("TORCHLOOM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TORCHLOOM_CACHE_BYTES")
    make = logged("compiles", compilation._machine_code, lambda *args: os.getpid())
    monkeypatch.setattr(compilation, "_machine_code", make)
    monkeypatch.setattr(Filler, "fill", logged("threads", Filler.fill, lambda *args: args[-1]))
    programs.program_for.cache_clear()
    epoch(torchloom.accelerate(TRANSFORM), "fork")
    compiles = (tmp_path / "compiles").read_text().split()
    assert 0 < len(compiles) == len(list(tmp_path.glob("cache/*.loom")))
    assert set((tmp_path / "threads").read_text().split()) == {"1"}


LATE_CALLS = """
import os, sys, threading, time, torch, torchloom

x = torch.ones(3, 200, 200, dtype=torch.uint8)
fast = torchloom.accelerate(lambda images: [y / 4 for y in images], threads=2)

def serve():
    fast([x])
    threading.main_thread().join()
    print(sum(y.mean().item() for y in fast([x.clone() for _ in range(4)])))

threading.Thread(target=serve).start()
while "torchloom.deferred.programs" not in sys.modules:
    time.sleep(0.001)
if not os.fork():
    os._exit(int(torchloom.accelerate(lambda y: y * 7, threads=1)(x).max()))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_fork_during_a_compile_and_a_call_after_the_main_thread_has_ended():
    command, environment = [sys.executable, "-c", LATE_CALLS], os.environ | {"OMP_NUM_THREADS": "1"}
    output = subprocess.check_output(command, env=environment, text=True, timeout=300)
    assert output.split() == ["7", "1.0"]
