"""Random Python programs, captured on every road in: each call agrees with eager or is refused.

To run many: python test/property/test_capture_programs.py FIRST COUNT [--roads ...] [--log FILE]
"""

import argparse
import io
import logging
import math
import os
import random
import re
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext, redirect_stderr, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from python_programs import generate
from torch.utils import _pytree as pytree

sys.path.insert(0, str(Path(__file__).parents[1]))  # for a run as a script
from devices import interpreting_linalg
from harness import assert_same, tensors_of

import torchloom
from torchloom.base.collector import collector_paused
from torchloom.base.torch_exports import guards_as_text, recorded_guards, set_guards_as_text

PROGRAMS = 10 * int(os.environ.get("TORCHLOOM_EXAMPLES", 1))
NATIVE_EVERY = 10

RIGHT, WRONG, REFUSED = "right", "wrong", "refused"
RAISES = "raises"  # as eager does
IN_EAGER = "in-eager"  # right, but `torch.compile` warned that not all of it is compiled
NOT_OURS = "not-ours"  # PyTorch's own capture fails, or differs from eager in the same way


class Run(NamedTuple):
    inputs: list  # as the call left them
    result: object
    error: Exception | None


def run(function, program, call):
    inputs = call.tensors()
    try:
        return Run(inputs, function(*program.pack(*inputs)), None)
    except Exception as error:
        return Run(inputs, None, error)


def brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def aliasing(done):
    """For each input and result, the first one that shares its memory, and how far apart."""
    tensors = [x for x in [*done.inputs, *tensors_of(done.result)] if x.numel()]
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    firsts = map(storages.index, storages)
    return [(n, x.data_ptr() - tensors[n].data_ptr()) for n, x in zip(firsts, tensors)]


def outline(done):
    result = pytree.tree_map_only(torch.Tensor, lambda x: (list(x.shape), x.stride()), done.result)
    return f"{result} with aliasing {aliasing(done)}"


ASPECTS = {
    "values": lambda ours, eager: assert_same(ours.result, eager.result, layout=False),
    "inputs": lambda ours, eager: assert_same(ours.inputs, eager.inputs),
    "layout": lambda ours, eager: assert_same(ours.result, eager.result),
    "aliasing": lambda ours, eager: assert_same(aliasing(ours), aliasing(eager)),
}


def differences(ours, eager, aspects=("values", "inputs")):
    if ours.error and eager.error:
        return {}
    if ours.error:
        return {"raises": brief(ours.error)}
    if eager.error:
        return {"returns": f"eager raises {brief(eager.error)}"}
    found = {}
    for aspect in aspects:
        try:
            ASPECTS[aspect](ours, eager)
        except AssertionError as error:
            found[aspect] = brief(error) if str(error) else f"{outline(ours)}, not {outline(eager)}"
    return found


def wrong(found):
    return WRONG, "{}: {}".format(*next(iter(found.items())))


def is_exports_fault(exported, program, ours, call):
    """Export misses a branch on a size being 0 or 1, or has it look like an op's (capture.md)."""
    guards = recorded_guards(exported) or ()
    names = exported.module_call_graph[0].signature.forward_arg_names
    scope = {"L": dict(zip(names, program.pack(*call.tensors()))), "math": math, "torch": torch}
    for text, (_, _, is_from_op) in zip(guards_as_text(exported), guards):
        is_layout = is_from_op or re.search(r" (!= 1|> 1|>= 2)$", text)
        with suppress(ZeroDivisionError):
            if not is_layout and not eval(text, scope):
                return False
    theirs = run(exported.module(check_guards=False), program, call)
    is_small = any(size < 2 for x in ours.inputs for size in x.shape)
    return not differences(ours, theirs) or (is_small and theirs.error is not None)


def fails_only_in_dead_code(model, program, ours, eager, call):
    """Whether PyTorch gives our result too, once it has dropped the ops that nothing uses."""
    if not isinstance(eager.error, IndexError):
        return False
    example = program.pack(*program.calls[0].tensors())
    exported = torch.export.export(model, example, dynamic_shapes=program.dynamic_shapes())
    set_guards_as_text(exported, [])
    pruned = exported.run_decompositions({}).module(check_guards=False)
    return not differences(ours, run(pruned, program, call))


def agree_or_refuse(program, model, compile_it, is_excused=None):
    try:
        compiled = compile_it()
    except Exception as error:
        verdict = REFUSED if isinstance(error, torchloom.CompileError) else WRONG
        yield from ((call, verdict, brief(error)) for call in program.calls)
        return
    for call in program.calls:
        ours, eager = run(compiled, program, call), run(model, program, call)
        if ours.error:
            refusal = RAISES if eager.error else REFUSED
            is_refusal = isinstance(ours.error, torchloom.InputError)
            yield call, refusal if is_refusal else WRONG, brief(ours.error)
        elif re.search("view size is not compatible|tensor of 0 elements", str(eager.error)):
            yield call, NOT_OURS, "a program takes any strides, and knows what -1 stood for"
        elif not (found := differences(ours, eager)):
            yield call, RIGHT, ""
        elif "returns" in found and fails_only_in_dead_code(model, program, ours, eager, call):
            yield call, NOT_OURS, "the op that raises in eager has a result that nothing uses"
        elif is_excused and is_excused(ours, call):
            yield call, NOT_OURS, "the exported module gives the same"
        else:
            yield call, *wrong(found)


def by_compile(program, model, folder):
    example, shapes = program.pack(*program.calls[0].tensors()), program.dynamic_shapes()
    return agree_or_refuse(
        program, model, lambda: torchloom.compile(model, example, dynamic_shapes=shapes)
    )


def by_pt2(program, model, folder):
    example, path = program.pack(*program.calls[0].tensors()), folder / "model.pt2"
    try:
        exported = torch.export.export(model, example, dynamic_shapes=program.dynamic_shapes())
        torch.export.save(exported, path)
    except Exception as error:
        return [(call, NOT_OURS, brief(error)) for call in program.calls]
    return agree_or_refuse(
        program,
        model,
        lambda: torchloom.compile(path),
        partial(is_exports_fault, exported, program),
    )


def dynamo_runs(program, model, backend, eager_runs):
    """Tracing is dear, so only a call or two may cause it. Later ones that would are left out."""
    dynamic, traces = random.Random(program.source).choice([(True, 1), (True, 2), (None, 2)])
    torch.compiler.reset()
    compiled, runs = torch.compile(model, backend=backend, dynamic=dynamic), {}
    for call, eager in eager_runs.items():
        with torch.compiler.set_stance("fail_on_recompile"):
            done = run(compiled, program, call)
        if "fail_on_recompile" not in str(done.error):
            runs[call] = done
        elif traces and not eager.error:
            runs[call], traces = run(compiled, program, call), traces - 1
    return runs


def by_torch_compile(program, model, folder):
    eager_runs = {call: run(model, program, call) for call in program.calls}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        runs = dynamo_runs(program, model, "torchloom", eager_runs)
    notes = [brief(w.message) for w in caught if str(w.message).startswith("torchloom")]
    pytorchs = None
    for call, ours in runs.items():
        eager = eager_runs[call]
        if not (found := differences(ours, eager, ASPECTS)):
            yield call, RAISES if eager.error else IN_EAGER if notes else RIGHT, "".join(notes[:1])
            continue
        pytorchs = pytorchs or dynamo_runs(program, model, "aot_eager", eager_runs)
        excused = differences(pytorchs.get(call, eager), eager, ASPECTS)
        if ".roll(" in program.source:  # Its format depends on the shift (docs/numerics.md).
            excused["layout"] = ""
        if own := {aspect: text for aspect, text in found.items() if aspect not in excused}:
            yield call, *wrong(own)
        else:
            yield call, NOT_OURS, f"aot_eager differs too: {', '.join(found)}"


ROADS = {"compile": by_compile, "pt2": by_pt2, "torch.compile": by_torch_compile}


@contextmanager
def quietly():
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def try_program(seed, road, native_every=NATIVE_EVERY):
    """Each call with its verdict and the reason; and a report, if any is wrong."""
    program = generate(seed)
    back_end = interpreting_linalg() if seed % native_every else nullcontext()
    with tempfile.TemporaryDirectory() as folder, quietly(), collector_paused(), back_end:
        (path := Path(folder) / "model.py").write_text(program.source)
        outcomes = list(ROADS[road](program, program.model(path), Path(folder)))
    faults = [f"  {call}: {reason}" for call, verdict, reason in outcomes if verdict == WRONG]
    heading = f"seed {seed} by {road}, example {program.calls[0]}, dynamic {program.dynamic_axes}"
    return outcomes, "\n".join([heading, program.source, *faults, ""]) if faults else ""


@pytest.mark.parametrize("road", ROADS)
def test_calls_agree_with_eager_or_are_refused(road):
    tried = [try_program(seed, road) for seed in range(PROGRAMS)]
    if reports := [report for _, report in tried if report]:
        pytest.fail("\n".join(reports), pytrace=False)
    # The example is left out: a program that is pinned to it must not count as a success.
    totals = Counter(verdict for outcomes, _ in tried for _, verdict, _ in outcomes[1:])
    assert totals[RIGHT] > (totals[RIGHT] + totals[REFUSED] + totals[IN_EAGER]) / 3, totals


@pytest.mark.parametrize(
    "seed, road",
    [
        (821, "compile"),
        (1063, "compile"),
        (1075, "torch.compile"),
        (1118, "compile"),
        (1228, "compile"),
        (1334, "compile"),
        (1339, "pt2"),
        (2033, "compile"),
        (2722, "compile"),
    ],
)
def test_programs_that_write_through_a_view_or_to_an_unused_tensor(seed, road):
    outcomes, report = try_program(seed, road)
    assert not report, report
    if torch.__version__ >= "2.14":  # Earlier releases leave the sizes of these slices unknown.
        assert RIGHT in {verdict for _, verdict, _ in outcomes}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int)
    parser.add_argument("--roads", nargs="+", choices=ROADS, default=list(ROADS))
    parser.add_argument("--log", default=os.devnull, help="gets seed, road, sizes, verdict, reason")
    parser.add_argument(
        "--native-every", type=int, default=NATIVE_EVERY, help="other seeds are interpreted"
    )
    options = parser.parse_args()
    os.environ["TORCHLOOM_CACHE_BYTES"] = "0"
    torch.set_num_threads(1)
    totals, seconds = {road: Counter() for road in options.roads}, Counter()
    failed = {road: [] for road in options.roads}
    with open(options.log, "w", buffering=1) as log:
        for seed in range(options.first, options.first + options.count):
            for road in options.roads:
                start = time.process_time()
                outcomes, report = try_program(seed, road, options.native_every)
                seconds[road] += time.process_time() - start
                for call, verdict, reason in outcomes:
                    totals[road][verdict] += 1
                    print(seed, road, call, verdict, reason, sep="\t", file=log)
                if report:
                    failed[road].append(seed)
                    print(report, flush=True)
    for road, counts in totals.items():
        calls = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
        cost = f"{seconds[road] / options.count:.2f} CPU seconds a program"
        print(f"{road}: {calls}; {cost}; failing seeds: {failed[road]}")
    return any(failed.values())


if __name__ == "__main__":
    sys.exit(main())
