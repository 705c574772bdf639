"""Branches and loops in MLIR text, at each level, where sizes may change as they go."""

import re
import signal
import subprocess
import sys

import pytest
import torch
from harness import assert_same, randn

import torchloom
from torchloom.dialects.verifier import verify
from torchloom.driver import pipelines
from torchloom.frontend.mlir.parser import parse_text

GROWING = """
!any = !torch.vtensor<*,f32>
func.func @main(%x: !torch.vtensor<[2,3],f32>, %n: !torch.int, %limit: !torch.float)
    -> (!any, !any, !torch.float) {
  %true = torch.constant.bool true
  %none = torch.constant.none
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %half = torch.constant.float 0.5
  %start = torch.tensor_static_info_cast %x : !torch.vtensor<[2,3],f32> to !any
  %0:3 = torch.prim.Loop %n, %true, init(%start, %start, %half) {
  ^bb0(%i: !torch.int, %all: !any, %last: !any, %total: !torch.float):
    %next = torch.aten.add.Scalar %last, %i, %one : !any, !torch.int, !torch.int -> !any
    %pieces = torch.prim.ListConstruct %all, %next : (!any, !any) -> !torch.list<vtensor>
    %more = torch.aten.cat %pieces, %zero : !torch.list<vtensor>, !torch.int -> !any
    %sum = torch.aten.add.float_int %total, %i : !torch.float, !torch.int -> !torch.float
    %on = torch.aten.lt.float %sum, %limit : !torch.float, !torch.float -> !torch.bool
    torch.prim.Loop.condition %on, iter(%more, %next, %sum : !any, !any, !torch.float)
  } : (!torch.int, !torch.bool, !any, !any, !torch.float) -> (!any, !any, !torch.float)
  return %0#0, %0#1, %0#2 : !any, !any, !torch.float
}
"""


def growing(x, n, limit):
    everything, last, total = x, x, 0.5
    for i in range(n):
        last, total = last + i, total + i
        everything = torch.cat([everything, last])
        if total >= limit:
            break
    return everything, last, total


HALVING = """
!image = !torch.vtensor<[1,2,?,?],f32>
func.func @main(%x: !image, %goes: !torch.bool) -> (!image, !torch.bool) {
  %most = torch.constant.int 9223372036854775807
  %false = torch.constant.bool false
  %one = torch.constant.int 1
  %two = torch.constant.int 2
  %zero = torch.constant.int 0
  %twos = torch.prim.ListConstruct %two : (!torch.int) -> !torch.list<int>
  %ones = torch.prim.ListConstruct %one : (!torch.int) -> !torch.list<int>
  %zeros = torch.prim.ListConstruct %zero : (!torch.int) -> !torch.list<int>
  %0:2 = torch.prim.Loop %most, %goes, init(%x, %false) {
  ^bb0(%i: !torch.int, %y: !image, %odd: !torch.bool):
    %height = torch.aten.size.int %y, %two : !image, !torch.int -> !torch.int
    %fits = torch.aten.ge.int %height, %two : !torch.int, !torch.int -> !torch.bool
    %z = torch.prim.If %fits -> (!image) {
      %p = torch.aten.max_pool2d %y, %twos, %twos, %zeros, %ones, %false : !image,
        !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool
        -> !image
      torch.prim.If.yield %p : !image
    } else {
      torch.prim.If.yield %y : !image
    }
    %even = torch.aten.__not__ %odd : !torch.bool -> !torch.bool
    torch.prim.Loop.condition %fits, iter(%z, %even : !image, !torch.bool)
  } : (!torch.int, !torch.bool, !image, !torch.bool) -> (!image, !torch.bool)
  return %0#0, %0#1 : !image, !torch.bool
}
"""


def halving(x, goes):
    is_odd = False
    while goes:
        goes, is_odd = x.shape[2] >= 2, not is_odd
        x = torch.max_pool2d(x, 2) if goes else x
    return x, is_odd


FIBONACCI = """
#same = affine_map<(i) -> (i)>
func.func @main(%x: tensor<?xf32>) -> (tensor<?xf32>, tensor<?xf32>) {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %n = tensor.dim %x, %zero : tensor<?xf32>
  %0:2 = scf.for %i = %zero to %n step %one iter_args(%a = %x, %b = %x)
      -> (tensor<?xf32>, tensor<?xf32>) {
    %out = tensor.empty(%n) : tensor<?xf32>
    %c = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel"]}
        ins(%a : tensor<?xf32>) outs(%out : tensor<?xf32>) {
    ^bb0(%own: f32, %unused: f32):
      %other = tensor.extract %b[%i] : tensor<?xf32>
      %sum = arith.addf %own, %other : f32
      linalg.yield %sum : f32
    } -> tensor<?xf32>
    scf.yield %b, %c : tensor<?xf32>, tensor<?xf32>
  }
  return %0#0, %0#1 : tensor<?xf32>, tensor<?xf32>
}
"""


def fibonacci(x):
    a, b = x, x
    for i in range(len(x)):
        a, b = b, a + b[i]
    return a, b


# torch-mlir reads the condition of ONNX's If in this way.
NEGATING = """
!row = !torch.vtensor<[3],f32>
func.func @main(%x: !row, %flag: !torch.vtensor<[],i1>) -> !row {
  %number = torch.aten.item %flag : !torch.vtensor<[],i1> -> !torch.int
  %holds = torch.aten.Bool.int %number : !torch.int -> !torch.bool
  %0 = torch.prim.If %holds -> (!row) {
    %1 = torch.aten.neg %x : !row -> !row
    torch.prim.If.yield %1 : !row
  } else {
    torch.prim.If.yield %x : !row
  }
  return %0 : !row
}
"""

PROGRAMS = {
    "negating": (
        NEGATING,
        lambda x, flag: -x if flag else x,
        [(randn(3), torch.tensor(flag)) for flag in (True, False)],
    ),
    "growing": (
        GROWING,
        growing,
        [(randn(2, 3), n, limit) for n, limit in ((3, 99.0), (0, 9.0), (50, 20.0), (-1, 9.0))],
    ),
    "halving": (
        HALVING,
        halving,
        [(randn(1, 2, 19, 70), True), (randn(1, 2, 1, 1), True), (randn(1, 2, 40, 40), False)],
    ),
    "fibonacci": (FIBONACCI, fibonacci, [(randn(n),) for n in (5, 0, 18, 1)]),
}


def saved(tmp_path, text):
    (path := tmp_path / "program.mlir").write_text(text)
    return path


@pytest.mark.parametrize("level", ["torch", "linalg", "loops"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_level_prints_parses_and_runs(tmp_path, name, level):
    text, reference, calls = PROGRAMS[name]
    if level != "torch" or "torch." in text:
        text = torchloom.lower(saved(tmp_path, text), to=level)
    for backend in ("native", "interpreter"):
        program = torchloom.compile(saved(tmp_path, text), backend=backend)
        for arguments in calls:
            assert_same(program(*arguments), reference(*arguments))


def test_a_size_that_is_declared_dynamic_may_stay_as_it_is(tmp_path):
    text = GROWING.replace("!any = !torch.vtensor<*,f32>", "!any = !torch.vtensor<[?,?],f32>")
    path = saved(tmp_path, text)
    module = parse_text(text)
    pipelines.run(module, "convert-torch-to-loom")  # without refining the shapes first
    verify(module)
    assert_same(torchloom.compile(path)(x := randn(2, 3), 4, 99.0), growing(x, 4, 99.0))


def test_appending_copies_only_when_the_room_runs_out(tmp_path):
    text = torchloom.lower(saved(tmp_path, GROWING), to="loops")
    assert re.search(r"scf.if %\w+ {\n *func.call ", text)
    assert_same(
        torchloom.compile(saved(tmp_path, text))(x := randn(2, 3), 70, 1e9), growing(x, 70, 1e9)
    )


def test_only_sizes_that_change_become_dynamic(tmp_path):
    text = torchloom.lower(saved(tmp_path, GROWING), to="torch")
    assert "-> (!torch.vtensor<[?,3],f32>, !torch.vtensor<[2,3],f32>, !torch.float)" in text


def test_a_failed_check_ends_a_loop_and_leaves_the_program_usable(tmp_path):
    program = torchloom.compile(saved(tmp_path, HALVING))
    with pytest.raises(torchloom.InputError, match="max_pool2d"):
        program(randn(1, 2, 16, 3), True)
    assert_same(program(x := randn(1, 2, 8, 8), True), halving(x, True))


@pytest.mark.parametrize("backend", ["native", "interpreter"])
def test_ctrl_c_ends_a_loop_that_never_does(tmp_path, backend):
    endless = HALVING.replace("condition %fits", "condition %goes")
    script = f"""if True:
        import numpy, os, signal, sys, threading, torchloom
        signal.signal(signal.SIGINT, signal.default_int_handler)
        program = torchloom.compile(sys.argv[1], backend={backend!r})
        x = numpy.ones((1, 2, 4, 4), "float32")
        threading.Timer(0.5, os.kill, (os.getpid(), {signal.SIGINT.value})).start()
        try:
            program(x, True)
        except KeyboardInterrupt:
            print(program(x, False)[0].shape)
    """
    command = [sys.executable, "-c", script, saved(tmp_path, endless)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
    assert done.stdout == "(1, 2, 4, 4)\n"
