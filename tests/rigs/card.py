"""A simulated CUDA card on a build of torch that has none.

The numbers are real and are computed on the CPU. A mark on a tensor's storage says that it is on `cuda:0`, so the code
under test takes its CUDA branches. Mixing devices raises, and each wait of the host for the card is counted. Kernels,
memory, CUDA's own autocast lists and `torch.compile` are not simulated, so this says nothing about speed.
"""

import contextlib
import os
import sys
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.utils.checkpoint
from torch.overrides import TorchFunctionMode

from tests.rigs import nccl

DEVICE = torch.device("cuda:0")

_TO_PYTHON = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose", "is_nonzero"}
_SIZED_BY_VALUES = {"nonzero", "argwhere", "bincount", "unique", "unique_consecutive", "masked_select"}
_ONLY_LOOK_AT_THE_OTHER = {"__set__", "view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type"}
_TAKE_LENGTHS_FROM_THE_HOST = {"lstm", "_pack_padded_sequence", "_pad_packed_sequence"}
_READ_NO_VALUES = {"is_contiguous", "size", "numel", "dim", "stride"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_TORCH = str(Path(torch.__file__).parent)


class Card:
    def __init__(self):
        self.waits = Counter()
        """How often the host has waited, by `folder/file.py:line` of the nearest caller outside torch."""
        self.groups = []
        """Every NCCL group that was made."""
        self.plugged_in = True

    def note_a_wait(self):
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith((_TORCH, __file__, nccl.__file__)):
            frame = frame.f_back
        self.waits[f"{Path(*Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}"] += 1


def _tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for each in value for tensor in _tensors_in(each)] if isinstance(value, list | tuple) else []


def _storage(tensor):
    try:
        return tensor.untyped_storage()
    except (NotImplementedError, RuntimeError):  # it is sparse, or inside vmap
        return SimpleNamespace()


def _is_on_card(tensor):
    return getattr(_storage(tensor), "is_on_card", False)


def _put_on_card(value):
    for tensor in _tensors_in(value):
        _storage(tensor).is_on_card = True
    return value


def _names_the_card(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


class _Placement(TorchFunctionMode):
    """Sees each call of torch from one thread, and decides where its result lies."""

    def __init__(self, card, in_backward=False):
        super().__init__()
        self._card, self._in_backward = card, in_backward

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if not self._card.plugged_in or func is torch.device or name == "_parse_to":
            return func(*args, **kwargs)
        if name == "__get__":
            return self._attribute(func, args[0])
        if name == "pin_memory":
            return args[0].clone()
        if name in ("to", "cuda", "cpu", "type_as"):
            return self._moved(name, args[0], args[1:], kwargs)
        if name not in _READ_NO_VALUES:
            nccl.current_stream().catch_up()
        kwargs.pop("pin_memory", None)
        if kwargs.get("device") is not None:
            return self._made(func, name, args, kwargs)
        given = _tensors_in([args, [*kwargs.values()]])
        if not any(map(_is_on_card, given)):
            return func(*args, **kwargs)
        self._inspect(name, given, kwargs)
        result = func(*args, **kwargs)
        new = result[0] if name in ("_pack_padded_sequence", "_pad_packed_sequence") else result
        old = {id(_storage(each)) for each in given}
        _put_on_card([each for each in _tensors_in(new) if id(_storage(each)) not in old])
        return result

    def _attribute(self, getter, tensor):
        name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
        if name in ("device", "is_cuda", "is_cpu", "grad") and _is_on_card(tensor):
            return {"device": DEVICE, "is_cuda": True, "is_cpu": False}.get(name, _put_on_card(value))
        return value

    def _made(self, func, name, args, kwargs):
        if not _names_the_card(kwargs["device"]):
            return func(*args, **kwargs)
        result = func(*args, **kwargs | {"device": "cpu"})
        if name in ("tensor", "as_tensor", "new_tensor") and not _is_on_card(result):
            self._card.note_a_wait()  # the values come from the host
            result = result.clone()
        return _put_on_card(result)

    def _moved(self, name, tensor, args, kwargs):
        copy, was_there = kwargs.pop("copy", False), _is_on_card(tensor)
        if args and isinstance(args[0], torch.Tensor):
            device, dtype = DEVICE if _is_on_card(args[0]) else args[0].device, args[0].dtype
            non_blocking = kwargs.get("non_blocking")
        elif name == "to":
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        else:
            device, dtype, non_blocking = name, None, kwargs.get("non_blocking")
        there = was_there if device is None else _names_the_card(device)
        if copy or there != was_there or dtype not in (None, tensor.dtype):  # otherwise no kernel is launched
            nccl.current_stream().catch_up()
        if there != was_there and not non_blocking:
            self._card.note_a_wait()
        result = tensor.to("cpu" if there else device, dtype, copy=copy or there != was_there)
        return _put_on_card(result) if there else result

    def _inspect(self, name, given, kwargs):
        """For a call with at least one tensor on the card."""
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        # Autograd makes its own tensors out of sight, so those have no mark.
        mixed = not self._in_backward and any(each.ndim and not _is_on_card(each) for each in given)
        if mixed and name not in _ONLY_LOOK_AT_THE_OTHER | _TAKE_LENGTHS_FROM_THE_HOST:
            if name != "copy_" and not (name in _INDEXING and _is_on_card(given[0])):
                raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu")
            if not kwargs.get("non_blocking"):
                self._card.note_a_wait()
        elif name in _TO_PYTHON | _SIZED_BY_VALUES or (
            name == "__getitem__" and any(each.dtype == torch.bool for each in given[1:])
        ):
            self._card.note_a_wait()


def _as_cuda(card, bf16):
    name, capability = ("NVIDIA A100-SXM4-40GB", (8, 0)) if bf16 else ("Tesla T4", (7, 5))
    generator, memory = torch.Generator(), (40 if bf16 else 16) << 30
    properties = SimpleNamespace(name=name, major=capability[0], minor=capability[1], total_memory=memory)
    return {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "device": lambda device: contextlib.nullcontext(),
        "is_bf16_supported": lambda including_emulation=True: bf16 or including_emulation,
        "get_device_name": lambda device=None: name,
        "get_device_capability": lambda device=None: capability,
        "get_device_properties": lambda device=None: properties,
        "default_generators": (generator,),
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
        "is_current_stream_capturing": lambda: False,
        "empty_cache": lambda: None,
        "synchronize": lambda device=None: nccl.current_stream().synchronize(),
        "current_stream": nccl.current_stream,
        "default_stream": nccl.default_stream,
        "stream": nccl.on_stream,
        "Stream": nccl.Stream,
        "Event": nccl.Event,
    }


def _autocast_on_the_host():
    def host(kind):
        return "cpu" if kind == "cuda" else kind

    enabled, dtype, begin = torch.is_autocast_enabled, torch.get_autocast_dtype, torch.autocast.__init__
    yield mock.patch.object(torch, "is_autocast_enabled", lambda kind="cuda": enabled(host(kind)))
    yield mock.patch.object(torch, "get_autocast_dtype", lambda kind: dtype(host(kind)))
    yield mock.patch.object(
        torch.autocast,
        "__init__",
        lambda self, device_type, *rest, **more: begin(self, host(device_type), *rest, **more),
    )


def _in_threads_and_hooks(card):
    """Torch keeps its modes for each thread, and leaves them for the length of a backward pass."""
    start, run_backward = threading.Thread.start, torch.autograd._engine_run_backward

    def start_with_the_card(thread):
        run = thread.run

        def run_with_the_card():
            with _Placement(card):
                run()

        thread.run = run_with_the_card
        start(thread)

    def backward_with_the_card(outputs, *args, **kwargs):
        with _Placement(card, in_backward=True):
            return run_backward(outputs, *args, **kwargs)

    yield mock.patch.object(threading.Thread, "start", start_with_the_card)
    yield mock.patch.object(torch.autograd, "_engine_run_backward", backward_with_the_card)


@contextlib.contextmanager
def simulated_card(bf16=True):
    """Gives a `Card`, in this thread and in those that start meanwhile. Without `bf16` it is an older one."""
    with contextlib.suppress(ImportError):  # peft imports it, and with a card in sight it would load CUDA's kernels
        import bitsandbytes  # noqa: F401
    card = Card()
    patches = [
        mock.patch.multiple(torch.cuda, **_as_cuda(card, bf16)),
        mock.patch.object(torch.distributed, "ProcessGroupNCCL", nccl.ProcessGroupNCCL, create=True),
        mock.patch.object(nccl, "card", card),
        mock.patch.object(torch.Tensor, "record_stream", lambda tensor, stream: None),
        mock.patch.dict(os.environ),
        # Activation checkpointing compares devices, and its first pass notes them where no mark can be seen.
        mock.patch.dict(torch.utils.checkpoint._allowed_determinism_checks_to_fns, default=lambda each: each.shape),
        *_autocast_on_the_host(),
        *_in_threads_and_hooks(card),
    ]
    with contextlib.ExitStack() as stack:
        stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        stack.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        for patch in patches:
            stack.enter_context(patch)
        try:
            with _Placement(card):
                yield card
        finally:
            card.plugged_in = False
            for group in card.groups:
                group.release()
