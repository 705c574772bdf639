"""Native code against eager on PyTorch's own samples. `eager_faults.py` lists the exceptions."""

import random
from collections import Counter, defaultdict

import devices
import pytest
import torch
from eager_faults import run_corrected
from harness import assert_same, compile_on, tensors_of
from samples import COPYING, INFOS, OPS, OTHER_OPS
from torch.utils._pytree import tree_map_only

import torchloom

SAMPLES_PER_PROGRAM = 12


def pytest_generate_tests(metafunc):
    if "dtype" in metafunc.fixturenames:
        every = metafunc.config.getoption("all", False)
        ops = OTHER_OPS if "other" in metafunc.function.__name__ else OPS
        pairs = [
            pytest.param(name, dtype, id=f"{name}-{dtype_name(dtype)}")
            for name, op in ops.items()
            for dtype in (op.dtypes if every else [random.Random(name).choice(op.dtypes)])
        ]
        metafunc.parametrize(("name", "dtype"), pairs)


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def arguments(sample):
    return (sample.input, *sample.args), sample.kwargs


def tensors(sample):
    return tensors_of(arguments(sample))


def call(function, sample, inputs):
    """Calls `function` as `sample` says, on `inputs` in place of its tensors."""
    remaining = iter(inputs)
    args, kwargs = tree_map_only(torch.Tensor, lambda _: next(remaining), arguments(sample))
    return function(*args, **kwargs)


def graph_key(sample):
    """Equal for samples that differ in data only, or in writing a padding as 1 or as (1, 1)."""
    args, kwargs = tree_map_only(torch.Tensor, lambda x: (x.shape, x.stride()), arguments(sample))
    windows = {
        name: value[0]
        for name in ("kernel_size", "stride", "padding", "dilation")
        if isinstance(value := kwargs.get(name), tuple) and len(set(value)) == 1
    }
    return repr((args, kwargs | windows))


def batches(name, samples, config):
    """The groups of samples with one graph, in batches that make one program each."""
    by_graph = defaultdict(list)
    for sample in samples:
        by_graph[graph_key(sample)].append(sample)
    groups = list(by_graph.values())
    random.Random(name).shuffle(groups)
    if not config.getoption("all", False):
        return [groups[:1]]
    part, parts = map(int, config.getoption("part").split("/"))
    groups = groups[part - 1 :: parts]
    return [groups[n : n + SAMPLES_PER_PROGRAM] for n in range(0, len(groups), SAMPLES_PER_PROGRAM)]


def compiled(function, samples):
    def model(inputs):
        return [call(function, *pair) for pair in zip(samples, inputs)]

    return compile_on(devices.chosen or "native", model, (list(map(tensors, samples)),))


def test_samples_agree_with_eager(name, dtype, pytestconfig, request):
    compare(name, OPS[name], dtype, pytestconfig, request)


def test_other_samples_agree_with_eager(name, dtype, pytestconfig, request):
    compare(name, OTHER_OPS[name], dtype, pytestconfig, request)


def compare(name, op, dtype, pytestconfig, request):
    agreed, exceptions = 0, Counter()
    for groups in batches(name, op.samples(dtype), pytestconfig):
        program = compiled(op.function, [group[0] for group in groups])
        for turn in range(max(map(len, groups))):
            samples = [group[turn % len(group)] for group in groups]
            results = program(list(map(tensors, samples)))
            for group, sample, actual in zip(groups, samples, results):
                if turn >= len(group):
                    continue
                expected, reasons = run_corrected(call, op.function, sample, tensors(sample))
                try:
                    assert_same(actual, expected, exact=bool(COPYING.search(name)))
                except AssertionError as error:
                    error.add_note(f"on {sample.summary()}")
                    raise
                agreed += 1
                exceptions.update(reasons)
    request.node.user_properties += [
        ("agreed", (name, dtype_name(dtype), agreed)),
        ("exceptions", dict(exceptions)),
    ]


@pytest.mark.parametrize("name", [name for name, info in INFOS.items() if info.error_inputs_func])
def test_error_inputs_are_refused(name, request):
    samples = [error.sample_input for error in INFOS[name].error_inputs("cpu")]
    for sample in samples:
        with pytest.raises(torchloom.TorchloomError):
            compiled(OPS[name].function, [sample])([tensors(sample)])
    request.node.user_properties.append(("agreed", (name, "refusals", len(samples))))
