"""Times `torchloom.load` against the creation of an ONNX Runtime session, and sizes the files.

Each contender loads its file in a new process that has done its imports. The file is in the
operating system's cache. The time is the least of several processes, which take turns.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

INT8 = "_int8"
COLUMNS = [
    *("models", "torchloom, ms", "onnxruntime, ms", "ratio"),
    *("weights, MB", "file, MB", "times the weights"),
]


def loader(suffix: str) -> Callable[[Path], object]:
    if suffix == ".loom":
        import torchloom

        return torchloom.load
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    return partial(onnxruntime.InferenceSession, providers=["CPUExecutionProvider"])


def load_here(path: Path) -> float:
    load, start = loader(path.suffix), time.perf_counter()
    _kept = load(path)  # Freeing it is not timed.
    return time.perf_counter() - start


def load_in_new_process(path: Path) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(load_here, path).result()


def write_files(name: str, ours: Path, theirs: Path) -> int:
    """Gives the size of the weights. Only this process imports torch."""
    import contenders
    from workloads import MODELS

    import torchloom

    module, inputs = MODELS[name]()
    torchloom.compile(module, inputs).save(ours)
    theirs.write_bytes(contenders.onnx_bytes(module, inputs))
    return sum(x.nbytes for x in module.state_dict().values())


def write_quantized_files(name: str, ours: Path, theirs: Path) -> int:
    import onnx
    import quantized

    import torchloom

    options = argparse.Namespace(folder=ours.parent, qoperator=False, signed=False)
    quantized.files(name.removesuffix(INT8), options)[1].replace(theirs)
    torchloom.compile(theirs).save(ours)
    return sum(onnx.numpy_helper.to_array(x).nbytes for x in onnx.load(theirs).graph.initializer)


def measure(name: str, rounds: int) -> float:
    """Prints one row, and gives our time relative to the peer's."""
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "model.loom"), Path(folder, "model.onnx")
        write = write_quantized_files if name.endswith(INT8) else write_files
        weights, size = write(name, *paths), paths[0].stat().st_size
        times = [list(map(load_in_new_process, paths)) for _ in range(rounds)]
    ours, theirs = map(min, zip(*times))
    cells = [name, f"{ours * 1e3:.0f}", f"{theirs * 1e3:.0f}", f"{ours / theirs:.2f}"]
    cells += [f"{weights / 1e6:.1f}", f"{size / 1e6:.1f}", f"{size / weights:.2f}"]
    print("|", " | ".join(cells), "|", flush=True)
    return ours / theirs


def main() -> None:
    from quantized import NETWORKS
    from workloads import MODELS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="rows; default: all")
    parser.add_argument("--rounds", type=int, default=5, help="processes for each contender")
    options = parser.parse_args()
    rows = [*MODELS, *(name + INT8 for name in NETWORKS)]
    if unknown := set(names := options.names or rows).difference(rows):
        parser.error(f"no such rows: {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    print("|", " | ".join(COLUMNS), "|\n|" + "---|" * len(COLUMNS))
    ratios = [measure(name, options.rounds) for name in names]
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, most {max(ratios):.2f}.")


if __name__ == "__main__":
    main()
