"""The driver, behind the real cuda-bindings: C functions that refuse whatever CUDA's would."""

import ctypes
import threading
import traceback
from ctypes import POINTER, c_char_p, c_int, c_uint, c_uint64, c_void_p

import shim

from simulated import queues
from simulated.native import machine

INVALID_VALUE, NOT_INITIALIZED, INVALID_CONTEXT, INVALID_HANDLE = 1, 3, 201, 400
NOT_FOUND, ASSERT, CAPTURE_UNSUPPORTED = 500, 710, 900
_TEXTS = {ASSERT: b"device-side assert triggered"}
_RELAXED, _NON_BLOCKING, _LEGACY_STREAM = 2, 1, 1
_FIRST_CONTEXT = 0x1000


class State:
    version = 13000
    is_initialized = False


class _Thread(threading.local):
    """A new thread has no context, as autograd's may have none."""

    def __init__(self):
        self.contexts, self.capture_mode = [], 0


class _Refused(Exception):
    pass


this_thread = _Thread()
_functions = {}
_modules, _kernels = [None], [None]
_OUT = POINTER(c_void_p)


def _require(condition, code):
    if not condition:
        raise _Refused(code)


def _device():
    _require(State.is_initialized, NOT_INITIALIZED)
    _require(this_thread.contexts, INVALID_CONTEXT)
    _require(not queues.Device.error, queues.Device.error)
    return this_thread.contexts[-1] - _FIRST_CONTEXT


def _api(*types, since=2000):
    """`since` is the version from which the name stands for a function with these parameters."""

    def declare(function):
        def call(*args):
            try:
                function(*args)
            except _Refused as refusal:
                return refusal.args[0]
            except BaseException:
                traceback.print_exc()
                return 999
            return 0

        _functions[function.__name__.encode()] = since, ctypes.CFUNCTYPE(c_int, *types)(call)

    return declare


@ctypes.CFUNCTYPE(c_void_p, c_char_p, c_int, c_uint64)
def _find(name, version, flags):
    since, function = _functions.get(name, (0, None))
    is_found = function and since <= version and flags <= _LEGACY_STREAM
    return ctypes.cast(function, c_void_p).value if is_found else None


@_api(c_char_p, _OUT, c_int, c_uint64, POINTER(c_int), since=12000)
def cuGetProcAddress(name, found, version, flags, status):
    _require(version <= State.version, INVALID_VALUE)
    machine.cuGetProcAddress_v2(name, found, version, c_uint64(flags), status)


@_api(c_uint)
def cuInit(flags):
    _require(flags == 0, INVALID_VALUE)
    State.is_initialized = True


@_api(POINTER(c_int))
def cuDriverGetVersion(version):
    version[0] = State.version


@_api(c_int, POINTER(c_char_p))
def cuGetErrorString(code, text):
    text[0] = _TEXTS.setdefault(code, b"error %d" % code)


@_api(POINTER(c_int), c_int)
def cuDeviceGet(device, ordinal):
    _require(State.is_initialized, NOT_INITIALIZED)
    _require(ordinal in (0, 1), INVALID_VALUE)
    device[0] = ordinal


@_api(_OUT, c_int, since=7000)
def cuDevicePrimaryCtxRetain(context, device):
    context[0] = _FIRST_CONTEXT + device


@_api(c_void_p, since=4000)
def cuCtxPushCurrent(context):
    _require(context in (_FIRST_CONTEXT, _FIRST_CONTEXT + 1), INVALID_CONTEXT)
    this_thread.contexts.append(context)


@_api(_OUT, since=4000)
def cuCtxPopCurrent(context):
    _require(this_thread.contexts, INVALID_CONTEXT)
    context[0] = this_thread.contexts.pop()


@_api(POINTER(c_int), since=10010)
def cuThreadExchangeStreamCaptureMode(mode):
    mode[0], this_thread.capture_mode = this_thread.capture_mode, mode[0]


@_api(_OUT, c_uint)
def cuStreamCreate(stream, flags):
    _device()
    _require(flags == _NON_BLOCKING, INVALID_VALUE)
    stream[0] = machine.new_stream()


@_api(_OUT, c_char_p)
def cuModuleLoadData(module, image):
    """The image is the source itself: see `compile_source`."""
    _require(
        this_thread.capture_mode == _RELAXED or not queues.current_capture(), CAPTURE_UNSUPPORTED
    )
    source = image.decode()
    _modules.append((_device(), source, shim.Module(source)))
    module[0] = len(_modules) - 1


@_api(_OUT, c_void_p, c_char_p)
def cuModuleGetFunction(function, module, name):
    device, source, built = _modules[module]
    _require(device == _device(), INVALID_HANDLE)
    _require(name.decode() in source, NOT_FOUND)
    _kernels.append((device, built, name.decode()))
    function[0] = len(_kernels) - 1


@_api(c_void_p, *[c_uint] * 7, c_void_p, _OUT, _OUT, since=4000)
def cuLaunchKernel(function, blocks, y, z, threads, ty, tz, shared, stream, parameters, extra):
    device, module, name = _kernels[function]
    _require(device == _device(), INVALID_HANDLE)
    _require(0 < blocks < 2**31 and 0 < threads <= 1024 and {y, z, ty, tz} == {1}, INVALID_VALUE)
    _require(parameters and not extra and not shared, INVALID_VALUE)
    block = ctypes.string_at(parameters[0], module.block_size(name))

    is_copy = name == "ember_copy"

    def work():
        try:
            module.launch(name, blocks, threads, block, queues.regions(device, is_copy))
        except shim.DeviceAssertion:
            queues.Device.error = ASSERT

    work()
    queues.enqueue("copy" if is_copy else "kernel", device, work, stream or 0)


def compile_source(source, capability):
    """Stands for NVRTC, which the tests of the kernels run for real."""
    return source.encode() + b"\0"


machine.set_finder(_find)
