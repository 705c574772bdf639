"""Makes a thumbnail of every image in a folder on a Dask cluster. Needs the extra `dask`.

The program is compiled once, here. Workers get it pickled, and import neither torch nor xDSL.

    python examples/dask_folder.py PHOTOS THUMBNAILS [--scheduler ADDRESS]
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from dask.distributed import Client, as_completed
from PIL import Image, ImageOps

import torchloom


def compile_thumbnail() -> torchloom.Program:
    import torch

    def thumbnail(photo: torch.Tensor) -> torch.Tensor:
        planes = photo.permute(2, 0, 1)[None]
        small = torch.nn.functional.interpolate(planes, (96, 128), mode="bicubic", antialias=True)
        return small[0].permute(1, 2, 0)

    example = torch.zeros(480, 640, 3, dtype=torch.uint8)
    any_size = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    # Dask already runs a task on each core.
    return torchloom.compile(thumbnail, (example,), dynamic_shapes=[any_size], threads=1)


def convert(path: Path, program: torchloom.Program, folder: Path) -> None:
    with Image.open(path) as image:
        photo = np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
    Image.fromarray(program(photo)).save(folder / f"{path.name}.png")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("photos", type=Path)
    parser.add_argument("thumbnails", type=Path)
    parser.add_argument("--scheduler", help="of a cluster that sees both folders (default: local)")
    options = parser.parse_args()
    paths, folder = sorted(options.photos.resolve().glob("[!.]*.*")), options.thumbnails.resolve()
    folder.mkdir(parents=True, exist_ok=True)

    local = {"n_workers": 2, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(options.scheduler) if options.scheduler else Client(**local) as client:
        program = client.scatter(compile_thumbnail(), broadcast=True)
        tasks = dict(zip(client.map(convert, paths, program=program, folder=folder), paths))
        failed = [task for task in as_completed(tasks) if task.exception()]
        for task in failed:
            print(f"{tasks[task]}: {task.exception()}", file=sys.stderr)
    print(f"{len(paths) - len(failed)} of {len(paths)} thumbnails are in {folder}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
