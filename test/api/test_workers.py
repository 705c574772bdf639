"""Programs in other processes: DataLoader workers, and a Dask cluster on this machine."""

import multiprocessing
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader

import torchloom

EXAMPLE = Path(__file__).parents[2] / "examples" / "dask_folder.py"


def shrink(x, size=(96, 128)):
    return F.interpolate(x[None], size, mode="bicubic", antialias=True)[0]


@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1)])
def test_data_loader_workers_run_a_program(start, workers):
    if start not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this platform cannot {start}")
    photos = [torch.randint(0, 256, (3, 400 + 9 * n, 600), dtype=torch.uint8) for n in range(4)]
    sizes = [{1: torch.export.Dim.DYNAMIC}]
    program = torchloom.compile(lambda x: shrink(x), photos[0], dynamic_shapes=sizes, threads=2)
    program(photos[0])  # The parent's threads are running when it forks.
    loader = DataLoader(
        photos,
        None,
        collate_fn=program,
        num_workers=workers,
        multiprocessing_context=start,
        timeout=120,
    )
    for result, photo in zip(loader, photos, strict=True):
        assert torch.equal(result, shrink(photo))


def test_the_dask_example_equals_eager_and_reports_a_bad_file(tmp_path):
    pytest.importorskip("distributed")
    photos = {f"{n}.png": np.random.default_rng(n).bytes(n * 300 * 3) for n in (120, 200, 333)}
    for name, data in photos.items():
        Image.frombytes("RGB", (300, len(data) // 900), data).save(tmp_path / name)
    (tmp_path / "notes.txt").write_text("no image")
    done = subprocess.run(
        [sys.executable, EXAMPLE, tmp_path, tmp_path / "out"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout[:6]) == (1, "3 of 4"), done.stderr
    assert "notes.txt: cannot identify" in done.stderr
    for name in photos:
        photo = torch.from_numpy(np.array(Image.open(tmp_path / name))).permute(2, 0, 1)
        found = np.array(Image.open(tmp_path / "out" / f"{name}.png"))
        assert np.array_equal(found, shrink(photo).permute(1, 2, 0))
