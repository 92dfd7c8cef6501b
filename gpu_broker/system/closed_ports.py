"""Whether nothing listens at an address. Only a refusal proves that; silence and other errors prove nothing."""

from __future__ import annotations

import errno
import socket
import struct
import sys
from urllib.parse import urlsplit

from ..config.addresses import endpoint

REFUSAL_S = 4  # Windows sends a refused connection again for two seconds before it says so
QUICK_REFUSAL_S = 0.25
NO_IPV6 = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT, errno.ENETUNREACH)
SIO_TCP_INITIAL_RTO = 0x98000011
NO_SECOND_TRY = struct.pack("HBx", 0xFFFF, 0xFE)


def _believe_the_first_refusal(probe: socket.socket) -> None:
    """Where Windows is too old for this, the probe merely runs out of time."""
    if sys.platform == "win32":
        import ctypes

        handle = ctypes.c_size_t(probe.fileno())
        code = ctypes.c_ulong(SIO_TCP_INITIAL_RTO)
        returned = ctypes.byref(ctypes.c_ulong())
        ctypes.WinDLL("ws2_32").WSAIoctl(handle, code, NO_SECOND_TRY, len(NO_SECOND_TRY), None, 0, returned, None, None)


def is_closed(url: str, *, quickly: bool = False) -> bool:
    """Whether every address of its host refuses a connection.

    Windows also refuses, for a moment, when a server's backlog is full. So `quickly`, which does without its second
    try, is only for a server that is not known to have been running.
    """
    try:
        addresses = socket.getaddrinfo(urlsplit(url).hostname, endpoint(url)[1], type=socket.SOCK_STREAM)
    except OSError:
        return False
    was_refused = False
    for family, kind, _, _, address in addresses:
        try:
            with socket.socket(family, kind) as probe:
                probe.settimeout(QUICK_REFUSAL_S if quickly else REFUSAL_S)
                if quickly:
                    _believe_the_first_refusal(probe)
                probe.connect(address)
            return False
        except ConnectionRefusedError:
            was_refused = True
        except OSError as error:
            if not (family == socket.AF_INET6 and error.errno in NO_IPV6):
                return False
    return was_refused
