import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from model_files import export, passing

import torchloom
from torchloom.tools import models
from torchloom.tools.explanation.explanation import Explanation

ODD_NAME = "</title></pre><script>alert('x')</script><img src=x onerror=\"x\">&amp;\x1b[2J"


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(4, 4, 3, padding=1), torch.nn.BatchNorm2d(4)

    def forward(self, x):
        y = self.norm(self.conv(x)).relu()
        both = torch.cat([F.max_pool2d(y, 2), F.avg_pool2d(y, 2)], 1)
        return {"total": both.sum(1), "features": y}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def block(command):
    export(Block().eval(), torch.ones(1, 4, 16, 16))


def test_kernels_are_traced_to_ops_and_to_each_other(block):
    explanation = Explanation("m.pt2", *models.open_module("m.pt2"), None, False)
    graph = explanation.graph
    assert [list(map(str, explanation.origins[call])) for call in graph.calls] == [
        ["conv2d", "(batch_norm)", "relu"],
        ["max_pool2d", "(cat)"],
        ["avg_pool2d", "(cat)"],
        ["sum"],
    ]
    conv, high, mean, total = graph.calls
    sources = [node.sources for node in (*graph.calls, *graph.outputs)]
    assert sources == [graph.inputs, [conv], [conv], [high, mean], [total], [conv]]
    assert [vars(b) for b in graph.buffers] == [{"first": 2, "last": 4, "size": 2048, "offset": 0}]


def test_a_loaded_number_is_a_dependence_and_a_size_is_not(command):
    def model(x):
        return x.sum().item(), torch.arange(x.shape[0])

    sizes = [{0: torch.export.Dim.DYNAMIC}]
    torchloom.compile(model, torch.ones(4), dynamic_shapes=sizes).save("m.loom")
    graph = Explanation("m.loom", *models.open_module("m.loom"), None, False).graph
    [number], [count] = (node.sources for node in graph.outputs)
    assert (number.kind, count.kind) == ("pointwise", "table")
    assert number.sources == graph.inputs


def test_the_text_has_lines_times_and_memory(command, block):
    said = command("explain m.pt2 --threads 1")
    assert re.search(r"out +total +float32\[1, 8, 8\]", said)
    assert re.search(r"test_explain.py:\d+ +max_pool2d, \(cat\) +both = torch.cat", said)
    shares = [int(share) for share in re.findall(r" ms +(\d+)%", said)]
    assert len(shares) == 4 and 98 <= sum(shares) <= 102
    assert re.findall(r"plan: (\w+)<tile", said) == [
        "direct",
        "separable",
        "separable",
        "pointwise",
    ]
    assert "on 1 thread " in said and "An arena of 2.0 KiB" in said


def test_the_page_is_self_contained_and_has_every_level(command, block):
    torchloom.compile("m.pt2").save("m.loom")
    command("explain m.loom -o page.html")
    page = Page("page.html")
    for part in ("torch.aten.conv2d", "loom.convolution", "scf.execute_region", "vector.load"):
        assert part in page.text
    assert "plan: separable<tile = [" in page.text
    assert "define void @main" in page.text and "svg" in page.tags
    assert not re.search(r"0x[0-9A-F]{64}|url\([^#]|@import", page.text)
    targets = {f"#{value}" for key, value in page.attributes if key == "id"}
    assert {value for key, value in page.attributes if key in ("href", "src")} <= targets


def test_names_stay_text(command):
    def model(x):
        return {ODD_NAME: x[ODD_NAME].relu()}

    program = torchloom.compile(model, ({ODD_NAME: torch.ones(3)},))
    program.save(name := "<img src=x>.loom")
    command(f"explain '{name}' -o page.html")
    page = Page("page.html")
    assert not page.tags & {"script", "img"} and "onerror" not in dict(page.attributes)
    assert name in page.text and "</title></pre><script>alert(" in page.text
    assert "\x1b" not in command(f"explain '{name}'")


def test_a_program_that_refuses_random_sizes_is_still_explained(command):
    rows = torch.export.Dim("rows", max=9)
    export(torch.nn.ReLU(), torch.ones(4), dynamic_shapes=[{0: rows}])
    said = command("explain m.pt2")
    assert "Not timed" in said and "--shape" in said and "relu" in said
    np.save("x.npy", np.ones(10, np.float32))
    assert command("explain m.pt2 x.npy", 1).startswith("m.pt2: error: ")


def test_assumptions_are_explained(command):
    export(torch.nn.ReLU(), torch.ones(4), dynamic_shapes=[{0: torch.export.Dim("rows", max=9)}])
    assert "Assumptions\n  input.size(0) must be at most 9\n" in command("explain m.pt2")
    command("explain m.pt2 -o page.html")
    assert "input.size(0) must be at most 9" in Page("page.html").text


@pytest.mark.parametrize("level", ["linalg", "loops"])
def test_lower_levels_are_explained(command, level):
    passing("[?,3],f32", "int")
    Path("low.mlir").write_text(torchloom.lower("m.mlir", to=level))
    command("explain low.mlir -o page.html")
    assert "medians" in Page("page.html").text


def test_the_page_does_not_replace_the_model(command):
    passing("[0],f32")
    Path("page.html").symlink_to("m.mlir")
    assert "would overwrite m.mlir" in command("explain m.mlir -o page.html", 1)
