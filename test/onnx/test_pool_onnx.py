"""ONNX's pools and MaxUnpool."""

from random import Random

import numpy as np
import pytest
from onnx_harness import assert_close, check, onnx_runtime, parsed, random
from onnx_trials import Node, pixels, seeds

import torchloom


def any_pool(r):
    operator, rank = r.choice(["AveragePool", "MaxPool", "LpPool"]), r.choice([1, 2, 2, 2, 3])

    def each(*choices):
        return [r.choice(choices) for _ in range(rank)]

    kernel, options = each(1, 2, 2, 3, 3, 5), {"strides": each(1, 1, 2, 3, 5)}
    dilations = each(1, 2, 3) if r.random() < 0.4 else [1] * rank
    extents = [(k - 1) * d + 1 for k, d in zip(kernel, dilations)]
    sizes = [n + more for n, more in zip(extents, each(0, 1, 2, 5, 14, 31))]
    sizes[r.randrange(rank)] += r.choice([0, 0, 150])
    # Neither oracle follows the specification for other windows with `auto_pad`.
    if dilations == [1] * rank and r.random() < 0.5:
        options["auto_pad"] = r.choice(["VALID", "SAME_UPPER", "SAME_LOWER"])
        options["strides"] = list(map(min, options["strides"], kernel))
    else:
        options |= {"pads": [r.randrange(k) for k in kernel * 2], "ceil_mode": r.randint(0, 1)}
    options |= {"kernel_shape": kernel, "dilations": dilations}
    dtype, outputs = r.choice([np.float32, np.float32, np.float16]), 1
    if operator == "MaxPool":
        dtype, outputs = r.choice([dtype, np.uint8, np.int8, np.float64]), r.randint(1, 2)
        options["storage_order"] = r.randint(0, 1)
    elif operator == "LpPool":
        options["p"] = r.randint(1, 3)
    elif extents == kernel or not options["ceil_mode"]:
        options["count_include_pad"] = r.randint(0, 1)
    x = pixels([r.randint(1, 2), r.choice([1, 3, 8]), *sizes], dtype)
    symbolic = r.choice([(), (), (0, 1), tuple(range(2, 2 + rank))])
    return Node(operator, [x], options, outputs=outputs, symbolic=symbolic)


@pytest.mark.parametrize("seed", seeds(8))
def test_random_pools_equal_onnx_runtime_and_the_reference(seed):
    print(node := any_pool(Random(seed)))
    ours = node.ours("native" if seed % 3 else "interpreter")
    assert_close(ours, onnx_runtime(node.model(), node.arguments))
    # The reference shifts windows in ceil mode, and mishandles the other pools' padding.
    if node.operator == "AveragePool" and not node.attributes.get("ceil_mode"):
        assert_close(ours, node.reference())


AS_THE_REFERENCE = {
    "padding_beyond_the_window": {"kernel_shape": [2, 3], "pads": [3, 5, 2, 11]},
    "counted_padding": {"kernel_shape": [2, 2], "pads": [0, 4, 3, 0], "count_include_pad": 1},
    "dilated_same": {"kernel_shape": [3, 3], "dilations": [2, 3], "auto_pad": "SAME_LOWER"},
    "four_axes": {"kernel_shape": [2, 2, 3, 2], "strides": [1, 2, 1, 2]},
}


@pytest.mark.parametrize("name", AS_THE_REFERENCE)
def test_averages_that_onnx_runtime_lacks(name):
    options = AS_THE_REFERENCE[name]
    x = random(1, 2, *[3, 4, 7, 19][-len(options["kernel_shape"]) :])
    node = Node("AveragePool", [x], options)
    assert_close(node.ours(), node.reference())


def test_same_padding_follows_the_size_at_run_time():
    model = parsed("""(float[N,2,H,W] x) => (y, at) {
        y, at = MaxPool<kernel_shape=[3, 4], strides=[2, 3], auto_pad="SAME_LOWER">(x) }""")
    check(model, *([random(2, 2, *size) - 9] for size in [(8, 30), (9, 31), (1, 2)]))


def test_same_padding_is_never_negative():
    options = {"kernel_shape": [1], "strides": [4], "auto_pad": "SAME_UPPER"}
    assert_close(Node("MaxPool", [x := random(1, 1, 8)], options).ours(), [x[..., ::4]])


def test_unpooling_takes_the_indices_of_a_pool():
    model = parsed("""(float[N,3,H,W] x) => (y) {
        most, at = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)
        shape = Shape(x)
        y = MaxUnpool<kernel_shape=[2, 2], strides=[2, 2]>(most, at, shape) }""")
    check(model, [random(2, 3, 7, 9)], [random(1, 3, 4, 4)])


def test_unpooling_checks_its_indices():
    inputs = [random(1, 1, 2), np.array([[[0, 4]]])]
    node = Node("MaxUnpool", inputs, {"kernel_shape": [2], "strides": [2]}, fed=True)
    with pytest.raises(torchloom.InputError, match="out of range"):
        node.ours()


def test_a_pad_joins_its_average(tmp_path):
    text = """(float[1,2,6,9] x) => (y) {
        padded = Pad(x, margins)
        y = AveragePool<kernel_shape=[3, 3]>(padded) }"""
    model = parsed(text, margins=np.array([0, 0, 1, 2, 0, 0, 1, 0]))
    check(model, [random(1, 2, 6, 9)])
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert "constant_pad_nd" not in torchloom.lower(path, to="torch")


REFUSED = {
    "kernel_shape must have 2 entries": ("MaxPool", {"kernel_shape": [2]}),
    "does not fit": ("AveragePool", {"kernel_shape": [9, 2], "pads": [1, 0, 0, 0]}),
    "pads must be at least 0": ("MaxPool", {"kernel_shape": [2, 2], "pads": [-1, 0, 0, 0]}),
    "p must be at least 1": ("LpPool", {"kernel_shape": [2, 2], "p": 0}),
    "storage_order = 2": ("MaxPool", {"kernel_shape": [2, 2], "storage_order": 2}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_nodes_are_refused(message):
    operator, options = REFUSED[message]
    with pytest.raises(torchloom.CompileError, match=message):
        Node(operator, [random(1, 1, 5, 5)], options).ours()
