"""A simulated CUDA for torch, so that real ComfyUI takes its GPU code paths on a machine with none.

    SIMCUDA_BOOKS=SOCKET python simcuda.py ComfyUI/main.py FLAGS        which `Books.seat` arranges

Tensors stay in host memory and compute on the CPU, but a storage that was made on a card says so, is charged to that
card until it dies, and may not be mixed with another device's. Freed memory stays reserved until `empty_cache`.
An allocation that does not fit raises torch's own out-of-memory error.

Storages of HOLLOW_BYTES or more are never copied, so a test can move a 20 GB `torch.empty` at no cost.
It has no dynamic VRAM, streams, pinned memory, paging or CUDA context, and tells nothing about speed.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import runpy
import sys
import threading
import types
import weakref
from collections.abc import Iterator
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # before anything is replaced, since it lists torch's functions
from torch import Tensor
from torch.overrides import TorchFunctionMode

MIB = 1 << 20
BLOCK = 20 * MIB
HOLLOW_BYTES = 256 * MIB
MAP_NORESERVE = 0x4000

books = Client(os.environ["SIMCUDA_BOOKS"])
lock = threading.RLock()


class Card:
    """One card, as torch's caching allocator sees it. Sizes are in bytes."""

    current = 0

    def __init__(self, uuid: str, total_mib: int) -> None:
        self.uuid = uuid
        self.total = total_mib * MIB
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0

    def reserve(self, size: int) -> tuple[bool, int]:
        """Return whether that much could be reserved, and how much of the card is then in use by anyone."""
        with lock:
            size = -(-size // BLOCK) * BLOCK
            books.send((self.uuid, size // MIB))
            fits, used_mib = books.recv()
            if fits:
                self.reserved = size
                self.peak_reserved = max(size, self.peak_reserved)
            return fits, used_mib * MIB

    def take(self, size: int) -> None:
        with lock:
            if self.allocated + size > self.reserved and not self.reserve(self.allocated + size)[0]:
                raise torch.cuda.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size // MIB} MiB.")
            self.allocated += size
            self.peak_allocated = max(self.allocated, self.peak_allocated)

    def give(self, size: int) -> None:
        with lock:
            self.allocated -= size


cards = [Card(*row) for row in books.recv()]


def index_of(device: Any) -> int | None:
    """Return the card that a device argument names, or None for any other device."""
    if isinstance(device, int):
        return device
    device = torch.device(device)
    if device.type != "cuda":
        return None
    return Card.current if device.index is None else int(device.index)


def card(device: Any = None) -> Card:
    index = Card.current if device is None else index_of(device)
    if index is None:
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return cards[index]


def home(tensor: Tensor) -> int | None:
    return getattr(tensor.untyped_storage(), "card", None) if tensor.layout is torch.strided else None


def charge(tensor: Tensor, index: int) -> None:
    storage = tensor.untyped_storage()
    if not hasattr(storage, "card"):
        cards[index].take(storage.nbytes())
        storage.card = index
        weakref.finalize(storage, cards[index].give, storage.nbytes()).atexit = False


def hollow(shape: Any, dtype: Any) -> Tensor:
    """Return a tensor whose pages the system has not promised, so that it may be larger than the machine's memory."""
    pages = mmap.mmap(-1, shape.numel() * dtype.itemsize, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=dtype).view(shape).detach()


def empty(*size: Any, **options: Any) -> Tensor:
    like = torch.empty(*size, **options | {"device": "meta"})
    return hollow(like.shape, like.dtype) if like.nbytes >= HOLLOW_BYTES else torch.empty(*size, **options)


def copy_of(tensor: Tensor, dtype: Any) -> Tensor:
    """Copying weights would take a third of a test render's time, so it is put off until one side is written to."""
    if tensor.nbytes >= HOLLOW_BYTES:
        return hollow(tensor.shape, dtype)
    storage = tensor.untyped_storage()
    if dtype == tensor.dtype and storage.resizable() and storage.nbytes() == tensor.nbytes >= MIB:
        return tensor._lazy_clone()
    return tensor.to(dtype=dtype, copy=True)


def move(tensor: Tensor, index: int | None, dtype: Any = None, copy: bool = False) -> Tensor:
    if home(tensor) == index and dtype in (None, tensor.dtype) and not copy:
        return tensor
    moved = copy_of(tensor, dtype or tensor.dtype)
    if index is not None:
        charge(moved, index)
    return moved


def to(tensor: Tensor, *given: Any, device: Any = None, dtype: Any = None, copy: bool = False, **_: Any) -> Tensor:
    index = home(tensor)
    for one in (*given, device):
        if isinstance(one, Tensor):
            index = home(one)
            dtype = one.dtype
        elif isinstance(one, torch.dtype):
            dtype = one
        elif isinstance(one, str | torch.device) or type(one) is int:
            if not isinstance(one, int) and torch.device(one).type == "meta":
                return tensor.to("meta", dtype)
            index = index_of(one)
    return move(tensor, index, dtype, copy)


def device_of(tensor: Tensor) -> Any:
    index = home(tensor)
    return tensor.device if index is None else torch.device("cuda", index)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for one in value:
            yield from tensors_in(one)


SIMULATED: dict[Any, Any] = {
    Tensor.to: to,
    Tensor.cuda: lambda tensor, device=None, **_: move(tensor, Card.current if device is None else index_of(device)),
    Tensor.cpu: lambda tensor, **_: move(tensor, None),
    Tensor.type_as: to,
    Tensor.device.__get__: device_of,
    Tensor.is_cuda.__get__: lambda tensor: home(tensor) is not None,
    Tensor.is_cpu.__get__: lambda tensor: home(tensor) is None and tensor.is_cpu,
}
UNTOUCHED = {torch.device, torch._C._nn._parse_to, Tensor.shape.__get__, Tensor.dtype.__get__, Tensor.nelement}
MAY_MIX = {
    Tensor.copy_,
    Tensor.__getitem__,
    Tensor.__setitem__,
    Tensor.data.__set__,
    torch._has_compatible_shallow_copy_type,
}


class Mode(TorchFunctionMode):
    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.device and args and isinstance(args[0], int):  # a torch for the CPU knows no accelerator
            return func("cuda", *args)
        if func in UNTOUCHED:
            return func(*args, **kwargs)
        if func in SIMULATED:
            return SIMULATED[func](*args, **kwargs)
        inputs = list(tensors_in((*args, *kwargs.values())))
        homes = {home(tensor) for tensor in inputs if tensor.dim() or home(tensor) is not None}
        if len(homes) > 1 and func not in MAY_MIX:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {getattr(func, '__name__', func)}")
        index = home(args[0]) if func in MAY_MIX else next(iter(homes), None)
        if kwargs.get("device") is not None:
            index = index_of(kwargs["device"])
            if index is not None:
                kwargs = kwargs | {"device": "cpu"}
        if func is Tensor.copy_ and args[0].nbytes >= HOLLOW_BYTES:
            return args[0]
        result = (
            empty(*args, **kwargs)
            if func is torch.empty and str(kwargs.get("device")) != "meta"
            else func(*args, **kwargs)
        )
        if index is not None:
            passed = {id(tensor.untyped_storage()) for tensor in inputs}
            for made in tensors_in(result):
                if id(made.untyped_storage()) not in passed:
                    charge(made, index)
        return result


def properties(device: Any = None) -> Any:
    one = card(device)
    uuid = one.uuid.removeprefix("GPU-")
    return types.SimpleNamespace(
        name="Simulated NVIDIA", uuid=uuid, total_memory=one.total, major=8, minor=6, is_integrated=0
    )


def stats(device: Any = None) -> dict[str, int]:
    one = card(device)
    sizes = {"active": one.allocated, "allocated": one.allocated, "reserved": one.reserved}
    return {f"{name}_bytes.all.current": size for name, size in sizes.items()} | {"num_ooms": 0}  # as cudaMallocAsync


def reset_peaks(device: Any = None) -> None:
    one = card(device)
    one.peak_allocated = one.allocated
    one.peak_reserved = one.reserved


def free_and_total(device: Any = None) -> tuple[int, int]:
    one = card(device)
    with lock:
        return one.total - one.reserve(one.reserved)[1], one.total


def empty_cache() -> None:
    with lock:
        for one in cards:
            one.reserve(one.allocated)


def set_device(device: Any) -> None:
    Card.current = cards.index(card(device))


class Generator(torch.Generator):
    def __new__(cls, device: Any = "cpu") -> Any:
        return super().__new__(cls, "cpu")


def install() -> None:
    vars(torch.cuda).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_bf16_supported=lambda *_, **__: False,
        device_count=lambda: len(cards),
        current_device=lambda: Card.current,
        set_device=set_device,
        device=lambda _: contextlib.nullcontext(),
        get_device_properties=properties,
        get_device_name=lambda device=None: properties(device).name,
        get_device_capability=lambda device=None: (8, 6),
        get_allocator_backend=lambda: "cudaMallocAsync",
        mem_get_info=free_and_total,
        memory_stats=stats,
        memory_allocated=lambda device=None: card(device).allocated,
        memory_reserved=lambda device=None: card(device).reserved,
        max_memory_allocated=lambda device=None: card(device).peak_allocated,
        max_memory_reserved=lambda device=None: card(device).peak_reserved,
        reset_peak_memory_stats=reset_peaks,
        empty_cache=empty_cache,
        ipc_collect=lambda *_, **__: None,
        synchronize=lambda *_, **__: None,
        _lazy_init=lambda *_, **__: None,
        manual_seed_all=lambda *_, **__: None,
    )
    torch.version.cuda = "13.0"  # by which ComfyUI knows an NVIDIA card
    torch.cuda.memory.memory_summary = lambda *_, **__: "simulated"
    torch.Generator = Generator
    start = vars(threading.Thread)["_bootstrap_inner"]

    def in_mode(thread: threading.Thread) -> None:  # a mode holds for one thread only
        with Mode():
            start(thread)

    threading.Thread._bootstrap_inner = in_mode  # type: ignore[attr-defined]
    Mode().__enter__()


if __name__ == "__main__":
    install()
    sys.argv.pop(0)
    sys.path[0] = str(Path(sys.argv[0]).parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
