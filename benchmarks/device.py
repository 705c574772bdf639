"""Runs the tests and the benchmark on an NVIDIA GPU, within a limit of time.

Processes on all cores test and compile. While one times a row, all others are stopped. Each result
is printed as it comes, and the tables at the end.
"""

import argparse
import json
import math
import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]
ASKS, TELLS = "torchloom asks for a turn", "torchloom tells "  # lines of a worker
COLUMNS = ["torchloom", "eager", "inductor", "ratio", "replayed", "moved, MB", "of copy speed"]
_NETWORKS = ("float16", "float32", "bfloat16")
_ROWS_PER_PROCESS, _FILES_PER_PROCESS = 6, 4  # A process takes seconds to start.
_LONGEST_TURN, _GRACE = 60, 10  # seconds
_SHOWN_LINES = 40


class Job(NamedTuple):
    names: list[str]
    is_test: bool = False


def group_of(name: str) -> str:
    return name.partition("/")[0]


def jobs_for(rows: list[str], files: list[str]) -> list[Job]:
    """From the most telling, since the time may run out."""

    def batches(names: list[str], size: int, is_test: bool = False) -> list[Job]:
        return [Job(names[n : n + size], is_test) for n in range(0, len(names), size)]

    own = [x for x in files if _is_first(x)]
    return [
        *batches(own, 1, True),
        *batches([x for x in rows if group_of(x) not in _NETWORKS], _ROWS_PER_PROCESS),
        *batches([x for x in rows if group_of(x) in _NETWORKS], 1),
        *batches([x for x in files if x not in own], _FILES_PER_PROCESS, True),
    ]


def _is_first(file: str) -> bool:
    """These need a device most, or take longest."""
    endings = "on_gpu.py", "launching.py", "opinfo.py", "opinfo_gradients.py"
    return file.endswith(endings) or "checked_on_gpu(" in (ROOT / file).read_text()


def test_files() -> list[str]:
    paths = sorted((ROOT / "test").glob("*/test_*.py"))
    tables = [x for x in paths if "checked(" in x.read_text() and x.parent.name != "onnx"]
    own = [x for x in paths if _is_first(str(x)) or "@with_gpu" in x.read_text()]
    return [str(x.relative_to(ROOT)) for x in dict.fromkeys([*own, *tables])]


def ratio_of(found: dict[str, Any]) -> float | None:
    peers = [found[name] for name in ("eager", "inductor") if name in found]
    return min(peers) / found["torchloom"] if peers else None


def line_of(name: str, found: dict[str, Any]) -> str:
    def milliseconds(key: str) -> str:
        return f"{found[key] * 1e3:.3g}" if key in found else ""

    cells = [
        *map(milliseconds, COLUMNS[:3]),
        f"{ratio:.2f}" if (ratio := ratio_of(found)) else "",
        milliseconds("replayed"),
        f"{found['bytes'] / 1e6:.0f}" if "bytes" in found else "",
        f"{found['copy'] / found['replayed']:.0%}" if "copy" in found else "",
    ]
    return f"| {' | '.join([name, *cells])} |"


def header(title: str) -> str:
    return f"| {' | '.join([f'{title}, ms', *COLUMNS])} |\n|" + "---|" * (len(COLUMNS) + 1)


class Session:
    def __init__(self, device: str, deadline: float = math.inf) -> None:
        self.device, self.deadline, self.is_over = device, deadline, False
        self.rows: dict[str, dict[str, Any]] = {}
        self.passed: list[str] = []
        self.failed: list[str] = []
        self._running: set[subprocess.Popen[str]] = set()
        self._turn = threading.Lock()  # No process starts during a turn either.

    def run(self, job: Job) -> None:
        options = ["-q", "--tb=short", "--disable-warnings", "--continue-on-collection-errors"]
        pytest = ["-m", "pytest", *options, "-m", "device", "-p", "no:cacheprovider", "--device"]
        command = [*(pytest if job.is_test else ["benchmarks/gpu_worker.py"]), self.device]
        with self._turn:
            if self.is_over or time.monotonic() >= self.deadline:
                return
            process = subprocess.Popen(
                [sys.executable, *command, *job.names],
                cwd=ROOT,
                env={**os.environ, "OMP_NUM_THREADS": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                process_group=0,  # with the compilers that it starts
            )
            self._running.add(process)
        with process:
            output = list(self._serve(process))
        self._running.discard(process)
        self._conclude(job, process.returncode, output)

    def _serve(self, process: Any) -> Iterator[str]:
        """Gives its other lines."""
        for line in process.stdout:
            if line.startswith(ASKS):
                with self._alone(process), suppress(BrokenPipeError):
                    print(file=process.stdin, flush=True)
                    while (line := process.stdout.readline()) and not line.startswith(TELLS):
                        yield line
            if line.startswith(TELLS):
                self._note(json.loads(line.removeprefix(TELLS)))
            elif not line.startswith(ASKS):
                yield line

    @contextmanager
    def _alone(self, process: Any) -> Iterator[None]:
        with self._turn:
            others = self._running - {process}
            watchdog = threading.Timer(_LONGEST_TURN, _send, ({process}, signal.SIGKILL))
            watchdog.start()
            _send(others, signal.SIGSTOP)
            try:
                yield
            finally:
                watchdog.cancel()
                _send(others, signal.SIGCONT)

    def _note(self, found: dict[str, Any]) -> None:
        name = found["name"]
        if "error" not in found:
            self.rows[name] = found
            print(line_of(name, found), flush=True)
        elif not self.is_over:
            self.failed.append(name)
            print(f"{name} FAILED:\n{found['error']}", flush=True)

    def _conclude(self, job: Job, status: int, output: list[str]) -> None:
        title, last = " ".join(job.names), "".join(output[-1:]).strip()
        if self.is_over and status:
            has_failed = job.is_test and ("failed" in last or "error" in last)
        else:
            has_failed = status not in (0, 5)  # pytest gives 5 if it selects no test.
        if has_failed:
            self.failed += [x for x in job.names if x not in self.rows and x not in self.failed]
            print(f"{title} FAILED:\n{''.join(output[-_SHOWN_LINES:])}", flush=True)
        elif job.is_test:
            self.passed += [] if self.is_over and status else job.names
            print(f"{title}: {last}", flush=True)
        else:
            print(*(x for x in output if "Warning: torchloom" in x), sep="", end="", flush=True)

    def end(self, request: signal.Signals) -> None:
        self.is_over = True
        _send(self._running, request)
        _send(self._running, signal.SIGCONT)

    def report(self, rows: list[str], files: list[str]) -> bool:
        """Whether all has run, and was right."""
        for group, names in groupby((x for x in rows if x in self.rows), group_of):
            found = {name.partition("/")[2]: self.rows[name] for name in names}
            print("", header(group), *map(line_of, found, found.values()), sep="\n")
            if ratios := [*filter(None, map(ratio_of, found.values()))]:
                mean = statistics.geometric_mean(ratios)
                print(f"\nGeometric mean {mean:.2f}, least {min(ratios):.2f}.")
        known = {*self.rows, *self.passed, *self.failed}
        unfinished = [x for x in (*rows, *files) if x not in known]
        print(f"\n{len(self.rows)} rows were timed, and {len(self.passed)} files of tests passed.")
        for title, names in {"Failed": self.failed, "Out of time": unfinished}.items():
            if names:
                print(f"{title}:", *names)
        return not (self.failed or unfinished)


def _send(processes: Any, request: signal.Signals) -> None:
    for process in list(processes):
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, request)


def main(arguments: list[str] | None = None) -> None:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="groups, group/row, test or files; default: all")
    parser.add_argument("--seconds", type=int, default=560, help="when to stop")
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument(
        "--device", choices=["cuda", "simulated"], default="cuda", help="simulated: a rehearsal"
    )
    options = parser.parse_args(arguments)
    import torch
    from gpu_rows import ROWS

    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device")
    known, wanted = [*ROWS, *test_files()], set(options.names)
    if unknown := wanted.difference(known, map(group_of, known)):
        parser.error(f"no such rows or tests: {', '.join(unknown)}")
    chosen = [x for x in known if not wanted or {x, group_of(x)} & wanted]
    rows, files = [x for x in chosen if x in ROWS], [x for x in chosen if x not in ROWS]
    is_real = options.device == "cuda"
    name = torch.cuda.get_device_name() if is_real else "a simulated GPU, whose times mean nothing"
    print(f"torch {torch.__version__} on {name}\n\n{header('as they come')}", flush=True)

    session = Session(options.device, start + options.seconds)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ThreadPoolExecutor(options.processes) as pool:
        futures = [pool.submit(session.run, job) for job in jobs_for(rows, files)]
        try:
            with suppress(KeyboardInterrupt):
                wait(futures, session.deadline - time.monotonic())
                session.end(signal.SIGINT)  # pytest then tells how far it got.
                wait(futures, _GRACE)
        finally:
            session.end(signal.SIGKILL)
    is_good = session.report(rows, files)
    for future in futures:
        future.result()
    sys.exit(not is_good)


if __name__ == "__main__":
    main()
