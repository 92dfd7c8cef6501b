"""Ending a program with its starter on Windows, where a process that is ended gets no signal to pass on."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Iterator

EXTENDED_LIMITS = 9
MAY_LEAVE = 0x800
ENDS_WHEN_CLOSED = 0x2000


class _BasicLimits(ctypes.Structure):
    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", ctypes.c_uint32),
        ("working_set", ctypes.c_size_t * 2),
        ("processes", ctypes.c_uint32),
        ("affinity", ctypes.c_size_t),
        ("classes", ctypes.c_uint32 * 2),
    )


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION"""

    _fields_ = (("basic", _BasicLimits), ("io", ctypes.c_uint64 * 6), ("memory", ctypes.c_size_t * 4))


@contextlib.contextmanager
def children_end_with_us() -> Iterator[bool]:
    """If this process is ended during the block, so is all that it has started. Yield whether that is arranged."""
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32")
        kernel.CreateJobObjectW.restype = ctypes.c_void_p
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
        this_process = ctypes.c_void_p(-1)

        def limit(flags: int) -> bool:
            limits = _Limits(_BasicLimits(flags=flags))
            size = ctypes.sizeof(limits)
            return bool(kernel.SetInformationJobObject(job, EXTENDED_LIMITS, ctypes.byref(limits), size))

        try:
            yield limit(MAY_LEAVE | ENDS_WHEN_CLOSED) and bool(kernel.AssignProcessToJobObject(job, this_process))
        finally:
            limit(MAY_LEAVE)
    else:
        yield False
