"""PyTorch's side of a GPU, without one: tensors on "cuda" whose memory is the host's.

They are plain tensors with CUDA's dispatch keys. So autograd, autocast, Dynamo and our own code
treat them as they would on a device. Each CUDA kernel of PyTorch is replaced by the CPU's, but for
the differences in `_UNLIKE_THE_CPU`. Our kernels run in the emulated driver. There is no cuDNN.
Work is done at once, so a stream is only a number. Each copy to the host is noted as a wait.

It cannot be undone, so it needs a process of its own.
"""

import ctypes
import threading
import time
import warnings
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path

import emulator
import torch
import torchvision  # noqa: F401 Its kernels are replaced too.
from torch.utils._pytree import tree_leaves, tree_map

from torchloom.runtime import cuda

aten = torch.ops.aten
GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
waits = []
"""What has made the host wait for the device."""


def _seen_from(device, x):
    """The same memory, as a tensor on the other device."""
    own = x.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), device, own.nbytes())
    storage.owner = own
    place = {"size": x.shape, "stride": x.stride(), "storage_offset": x.storage_offset()}
    if device == CPU:
        return torch.empty(0, dtype=x.dtype).set_(storage, **place)
    return _made(storage, x.dtype, **place)


def _made(storage, dtype, **place):
    facts = {"dtype": dtype, "device": GPU, "nbytes": 0, "data_ptr": 0, **place}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(facts, storage)


def _divide(x, y):
    """It multiplies by the reciprocal of a number."""
    if isinstance(y, torch.Tensor) and (y.is_cuda or y.ndim):
        return NotImplemented
    return x * torch.as_tensor(y, dtype=torch.float64).reciprocal().item()


def _mean(x, dim=None, keepdim=False, *, dtype=None):
    if (dtype or x.dtype) != torch.float32 or not x.numel():
        return NotImplemented
    total = x.sum(dim, keepdim, dtype=dtype)
    return total * (torch.tensor(float(total.numel())) / x.numel()).item()


def _copy(x, source, non_blocking=False):
    """A float that is too large for an integer becomes the largest, and a NaN may become 0."""
    is_cast = x.dtype in (torch.uint8, torch.int32, torch.int64) and torch.is_tensor(source)
    if not (is_cast and source.is_floating_point() and x.is_cuda and source.is_cuda):
        return NotImplemented
    result, floats = _seen_from(CPU, x), _seen_from(CPU, source)
    largest = 2.0 ** (31 if x.dtype == torch.int32 else 63)
    result.copy_(floats).masked_fill_(floats >= largest, torch.iinfo(x.dtype).max)
    if (x.dtype, source.dtype) == (torch.int32, torch.float32):
        result.masked_fill_(floats.isnan(), 0)
    return x


def _widening(op, x, dim, half_to_float):
    return op(x.float(), dim, False) if half_to_float else NotImplemented


def _narrowing(op, gradient, y, dim, dtype):
    return NotImplemented if dtype == y.dtype else op(gradient, y, dim, y.dtype).to(dtype)


def _grid_sample(x, *args):
    """PyTorch's would ask the driver whether to use cuDNN."""
    return (aten.grid_sampler_3d if x.dim() == 5 else aten.grid_sampler_2d)(x, *args)


def _floats_only(x, *args, **kwargs):
    if not x.is_floating_point():
        raise NotImplementedError(f"not implemented for {x.dtype}")
    return NotImplemented


_UNLIKE_THE_CPU = {
    aten.div.Tensor: _divide,
    aten.div_.Tensor: lambda x, y: z if (z := _divide(x, y)) is NotImplemented else x.copy_(z),
    aten.mean.dim: _mean,
    aten.copy_.default: _copy,
    **{x.default: partial(_widening, x) for x in (aten._softmax, aten._log_softmax)},
    **{
        x.default: partial(_narrowing, x)
        for x in (aten._softmax_backward_data, aten._log_softmax_backward_data)
    },
    aten.upsample_bilinear2d.default: _floats_only,
    aten.upsample_bicubic2d.default: _floats_only,
    aten._upsample_bilinear2d_aa.default: _floats_only,
    aten._upsample_bicubic2d_aa.default: _floats_only,
}
_MIXING_DEVICES = ("copy_", "index", "index_put_", "_index_put_impl_")
# These touch no element, so CUDA's own kernels work.
_VIEWS = ("as_strided", "view", "unfold", "_reshape_alias", "is_set_to", "set_", "view_as_")


def _on_the_cpu(op, *args, **kwargs):
    name = op.overloadpacket.__name__
    if (own := _UNLIKE_THE_CPU.get(op)) and (result := own(*args, **kwargs)) is not NotImplemented:
        return result
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if name not in _MIXING_DEVICES and any(x.is_cpu and x.ndim for x in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    if name in ("_local_scalar_dense", "nonzero", "equal") or (name == "copy_" and args[0].is_cpu):
        waits.append(name)
    originals = {}

    def to_host(x):
        if isinstance(x, torch.Tensor):
            own = _seen_from(CPU, x) if x.is_cuda else x
            originals[id(own)] = x, own
            return own
        return CPU if isinstance(x, torch.device) else x

    def to_device(x):
        if not isinstance(x, torch.Tensor):
            return x
        if id(x) not in originals:
            return _seen_from(GPU, x)
        original = originals[id(x)][0]
        return original if original.shape == x.shape else _take(original, x)

    args, kwargs = tree_map(to_host, (args, kwargs))
    for key in (own.name for own in op._schema.arguments if own.is_out):
        if torch.is_tensor(out := kwargs[key]) and not out.numel():  # It will be resized.
            kwargs[key] = fresh = torch.empty(0, dtype=out.dtype)
            originals[id(fresh)] = originals[id(out)][0], fresh
    # A number that was wrapped as a tensor has arrived as a number again.
    given = zip(op._schema.arguments, args)
    is_unwrapped = any(str(own.type) == "Tensor" and not torch.is_tensor(x) for own, x in given)
    return tree_map(to_device, (op.overloadpacket if is_unwrapped else op)(*args, **kwargs))


def _take(x, host):
    """Gives `x` the memory of a tensor on the host."""
    with torch.no_grad():
        x.data = _seen_from(GPU, host)
    return x


def _resize(x, size, *, memory_format=None):
    host = torch.empty(size, dtype=x.dtype, memory_format=memory_format)
    if host.nbytes + x.storage_offset() * x.itemsize > x.untyped_storage().nbytes():
        return _take(x, host)
    return x if x.shape == host.shape else x.as_strided_(size, host.stride())


def _kernel(function, *args, **kwargs):
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableAutocast(),
    ):
        return function(*args, **kwargs)


def _replace_kernels(stack):
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    names = {*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")}
    names = {x for x in names if has(x, "CPU")} | {"aten::copy_", "aten::convolution"}
    names |= {"aten::convolution_backward"}
    libraries = {x: torch.library.Library(x, "IMPL") for x in ("aten", "torchvision")}
    stack.callback(libraries.clear)  # It keeps them alive.
    libraries["aten"].impl("grid_sampler", _grid_sample, "AutogradCUDA")
    for full in names:
        space, _, name = full.partition("::")
        packet, _, overload = name.partition(".")
        if space in libraries and not packet.startswith(_VIEWS):
            op = getattr(getattr(getattr(torch.ops, space), packet), overload or "default")
            function = _resize if name == "resize_" else partial(_on_the_cpu, op)
            libraries[space].impl(name, partial(_kernel, function), "CUDA", allow_override=True)


class _State(threading.local):
    stream = None
    is_capturing = False


_state = _State()


class Stream:
    device, device_index = GPU, 0

    def __init__(self, *_):
        self.cuda_stream = emulator.STREAM  # the only one that the emulated driver has

    def wait_stream(self, other):
        other.record_event()

    def record_event(self):
        (event := Event()).record(self)
        return event

    def synchronize(self):
        waits.append("synchronize")


class Event:
    def __init__(self, **_):
        self.time = None

    def record(self, stream=None):
        self.time = time.perf_counter()

    def synchronize(self):
        waits.append("synchronize")

    def elapsed_time(self, end):
        return (end.time - self.time) * 1e3


class Graph:
    """Its work is done as it is captured, and a replay does nothing."""

    def capture_begin(self):
        self._waits, _state.is_capturing = len(waits), True

    def capture_end(self):
        _state.is_capturing = False
        if during := waits[self._waits :]:
            raise RuntimeError(f"operation not permitted when stream is capturing: {during}")

    def replay(self):
        pass


_DEFAULT_STREAM = Stream()


def _current_stream(*_):
    return _state.stream or _DEFAULT_STREAM


@contextmanager
def _on(stream):
    before = torch.cuda.current_stream()
    torch.cuda.set_stream(stream)
    try:
        yield
    finally:
        torch.cuda.set_stream(before)


@contextmanager
def _capturing(graph):
    torch.cuda.synchronize()
    with _on(Stream()):
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()


class _Properties:
    name, major, minor, multi_processor_count = "a simulated GPU", 9, 0, 132
    total_memory, L2_cache_size = 1 << 34, 1 << 16


_TORCH_CUDA = {
    **dict.fromkeys(("_lazy_init", "init", "set_device", "empty_cache"), lambda *_: None),
    **dict.fromkeys(("manual_seed", "manual_seed_all", "set_rng_state"), lambda *_: None),
    **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), lambda *_, **__: True),
    **dict.fromkeys(("current_device", "_exchange_device", "_maybe_exchange_device"), lambda *_: 0),
    "device_count": lambda: 1,
    "get_rng_state": lambda *_: torch.get_rng_state(),
    "get_device_properties": lambda *_: _Properties,
    "synchronize": lambda *_: waits.append("synchronize"),
    "current_stream": _current_stream,
    "set_stream": lambda stream: setattr(_state, "stream", stream),
    "is_current_stream_capturing": lambda: _state.is_capturing,
    "stream": _on,
    "graph": _capturing,
    "Stream": Stream,
    "Event": Event,
    "CUDAGraph": Graph,
}
_FOR_GOOD = ExitStack()


def _distinct(function):
    return lambda *args, **kwargs: function(*args, **kwargs)


def _claim_a_context():
    """Autograd asks CUDA's hooks in C++ whether the device is in use. They would ask the driver."""
    library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
    (find := library._ZN2at6detail12getCUDAHooksEv).restype = ctypes.c_void_p
    table = ctypes.c_void_p.from_address(find())
    copy = (ctypes.c_void_p * 128).from_buffer_copy(ctypes.string_at(table.value - 16, 1024))
    copy[6] = copy[4]  # After two words and two destructors, `hasPrimaryContext` becomes `isBuilt`.
    table.value = ctypes.addressof(copy) + 16
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(copy))


def _empty_strided(shape, strides, dtype):
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


@cache
def start():
    """Gives the emulated driver."""
    import torch._dynamo  # It looks at the real torch.cuda as it is imported.

    tensors = cuda.CudaTensors
    driver = _FOR_GOOD.enter_context(emulator.emulated())
    cuda.CudaTensors = tensors
    torch._C._ensureCUDADeviceGuardSet()
    _claim_a_context()
    torch.backends.cudnn.enabled = False
    with warnings.catch_warnings(action="ignore"):  # of each kernel that is replaced
        _replace_kernels(_FOR_GOOD)
    for name, x in _TORCH_CUDA.items():  # Dynamo needs distinct functions.
        setattr(torch.cuda, name, x if isinstance(x, type) else _distinct(x))
    torch._C._cuda_getCurrentRawStream = lambda index: emulator.STREAM
    torch._C._cuda_getCurrentStream, torch._C._cuda_getDevice = _current_stream, lambda: 0
    torch._C._dynamo.guards._empty_strided_cuda = _empty_strided
    return driver
