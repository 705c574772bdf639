"""The cuda back end without a GPU: the real cuda-bindings call a stand-in for the driver.

It runs each kernel's LLVM IR on the CPU, thread by thread, and holds launches to CUDA's limits. So
all is exercised but NVPTX's code generation, libdevice and the device itself.
"""

import ctypes
import re
import subprocess
import tempfile
from base64 import b64decode, b64encode
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from pathlib import Path

import pytest
import torch

from torchloom.base.target import host
from torchloom.lowering import backends
from torchloom.runtime import cuda
from torchloom.runtime.arrays import TorchTensors
from torchloom.runtime.jit import Library, compile_object

CONTEXT, STREAM = 0xC0, 0x57
INVALID_VALUE, INVALID_CONTEXT, NOT_FOUND, ASSERT = 1, 201, 500, 710
OLDEST_DRIVER, LEGACY_STREAM = 12000, 1
SOURCE = "// LLVM IR: "  # It goes with the PTX, also into the cache.
MISALIGNED_ADDRESS = 716
OUT = POINTER(c_void_p)
# As cuda.h declares them.
PROTOTYPES = {
    "cuGetProcAddress": [c_char_p, OUT, c_int, c_uint64, POINTER(c_int)],
    "cuInit": [c_uint],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDevicePrimaryCtxRetain": [OUT, c_int],
    "cuCtxPushCurrent": [c_void_p],
    "cuCtxPopCurrent": [OUT],
    "cuCtxGetCurrent": [OUT],
    "cuCtxSynchronize": [],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuModuleLoadData": [OUT, c_char_p],
    "cuModuleGetFunction": [OUT, c_void_p, c_char_p],
    "cuModuleUnload": [c_void_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
    "cuMemcpyDtoHAsync": [c_void_p, c_void_p, c_size_t, c_void_p],
    "cuStreamSynchronize": [c_void_p],
}
NEEDS_CONTEXT = re.compile("cuModule|cuLaunch|cuMem|cuStream|cuCtxSync")


def for_the_cpu(text):
    """The kernels, and a table of functions that call them with an array of arguments."""
    text = re.sub(r"@llvm\.nvvm\.([\w.]+)", lambda m: f"@emulated_{m[1].replace('.', '_')}", text)
    text = text.replace("@__assertfail", "@emulated_assertfail").replace("@__nv_", "@")
    text = text.replace("addrspacecast ptr addrspace(3)", "bitcast ptr").replace("addrspace(3)", "")
    # The CPU would forgive a wide access that is not aligned, and a GPU would not.
    check = r"  call void @emulated_alignment(ptr \1, i64 \2)\n\g<0>"
    text = re.sub(r"(?m)^.*(?:load|store) <.*, ptr (%\w+), align (\d+)$", check, text)
    text += "declare void @emulated_alignment(ptr, i64)\n"
    cases = []
    for name, parameters in re.findall(r"ptx_kernel void @(\w+)\((.*?)\)", text):
        types = [parameter.split()[0] for parameter in parameters.split(", ")]
        loads = "".join(
            f"%p{n} = getelementptr ptr, ptr %table, i64 {n}\n%q{n} = load ptr, ptr %p{n}\n"
            f"%a{n} = load {type_}, ptr %q{n}\n"
            for n, type_ in enumerate(types)
        )
        call = f"call void @{name}({', '.join(f'{t} %a{n}' for n, t in enumerate(types))})"
        text += f"define void @call_{name}(ptr %table) {{\n{loads}{call}\nret void\n}}\n"
        cases.append(f"ptr @call_{name}")
    cases.append("ptr null")  # There may be no kernel, and an object must not be empty.
    table = f"@kernels = constant [{len(cases)} x ptr] [{', '.join(cases)}]\n"
    return text.replace("ptx_kernel ", "").partition("\n")[2] + table


class Driver:
    def __init__(self):
        self.calls, self.modules, self.kernels = [], {}, [None]
        self.contexts, self.failing = [], {}
        with tempfile.TemporaryDirectory() as folder:
            source, path = Path(__file__).with_name("device.c"), Path(folder, "libcuda.so.1")
            options = ["-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
            subprocess.run(["cc", *options, source, "-o", path], check=True)
            self.library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        self.functions = {name: self._callback(name) for name in PROTOTYPES}
        self.find = CFUNCTYPE(c_void_p, c_char_p)(
            lambda name: ctypes.cast(self.functions.get(name.decode()), c_void_p).value
        )
        c_void_p.in_dll(self.library, "find_function").value = ctypes.cast(
            self.find, c_void_p
        ).value
        self.assertion = c_char_p.in_dll(self.library, "failed_assertion")

    def _callback(self, name):
        def function(*arguments):
            self.calls.append(name)
            if NEEDS_CONTEXT.match(name) and self.contexts[-1:] != [CONTEXT]:
                return INVALID_CONTEXT
            return self.failing.get(name) or getattr(self, name, lambda *_: 0)(*arguments) or 0

        return CFUNCTYPE(c_int, *PROTOTYPES[name])(function)

    def cuGetProcAddress(self, name, function, version, flags, found):
        """Before CUDA 4.0 these had other prototypes, and other flags may mean other streams."""
        if not 4000 <= version <= OLDEST_DRIVER or flags != LEGACY_STREAM:
            return INVALID_VALUE
        function[0] = self.find(name)
        found[0] = not function[0]

    def cuDeviceGet(self, device, ordinal):
        device[0] = ordinal

    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = CONTEXT

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent(self, context):
        context[0] = self.contexts.pop()

    def cuCtxGetCurrent(self, context):
        context[0] = self.contexts[-1] if self.contexts else None

    def cuGetErrorString(self, code, text):
        text[0] = b"the stand-in's reason"

    def cuModuleLoadData(self, module, image):
        image, _, encoded = image.partition(SOURCE.encode())
        text = b64decode(encoded).decode()
        library = Library([compile_object(host(), [for_the_cpu(text)], [])], "kernels")
        module[0] = id(library)
        self.modules[id(library)] = library, image.decode().split(".visible .entry ")[1:]

    def cuModuleGetFunction(self, function, module, name):
        library, entries = self.modules[module]
        if not any(found := [entry.startswith(f"{name.decode()}(") for entry in entries]):
            return NOT_FOUND
        n = found.index(True)
        self.kernels.append((ctypes.cast(library.address, OUT)[n], entries[n]))
        function[0] = len(self.kernels) - 1

    def cuModuleUnload(self, module):
        del self.modules[module]

    def cuLaunchKernel(self, function, *launch):
        (blocks, *ys, threads, y, z, shared, stream, arguments, extra) = launch
        address, ptx = self.kernels[function]
        most = min(1024, int(re.search(r"\.maxntid (\d+)", ptx)[1]))
        is_legal = 0 < blocks < 2**31 and 0 < threads <= most and ptx.count(".param ") * 8 <= 4096
        if not is_legal or (*ys, y, z, shared, stream, extra) != (1, 1, 1, 1, 0, STREAM, None):
            return INVALID_VALUE
        pointers = map(c_void_p, (address, arguments))
        if self.library.run_grid(
            *pointers, blocks, threads, bool(re.search("shfl.sync|bar.sync", ptx))
        ):
            return MISALIGNED_ADDRESS

    def cuMemcpyDtoHAsync(self, destination, source, size, stream):
        self.pending = destination, source, size

    def cuStreamSynchronize(self, stream):
        ctypes.memmove(*self.pending)


class HostMemory(cuda.CudaTensors):
    PLACE = TorchTensors.PLACE

    def __init__(self, device=None):
        TorchTensors.__init__(self)
        self.device, self.index = torch.device("cpu"), 0
        self.current_stream = lambda index: STREAM


@cache
def _driver():
    if torch.cuda.is_available():  # which torch must decide before the stand-in is loaded
        pytest.skip("there is a real driver; use --device cuda")
    pytest.importorskip("cuda.bindings")
    return Driver()


@contextmanager
def emulated():
    driver, compile_ptx = _driver(), backends.compile_ptx

    def recorded(text):
        return f"{compile_ptx(text)}{SOURCE}{b64encode(text.encode()).decode()}"

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends, "compile_ptx", recorded)
        patch.setattr(cuda, "CudaTensors", HostMemory)
        patch.setattr(cuda, "require_device", lambda: None)
        yield driver
