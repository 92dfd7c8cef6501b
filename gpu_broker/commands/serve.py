"""vram-broker serve"""

from __future__ import annotations

import asyncio
import logging
from argparse import Namespace

from ..config_file import config_path, load_config
from ..service.app import serve


def _without_request_bytes(record: logging.LogRecord) -> bool:
    """aiohttp quotes the bytes of a malformed request, and those may hold a key or a prompt."""
    error = record.exc_info[1] if record.exc_info else None
    return not type(error).__module__.startswith("aiohttp.http_exceptions")


def main(arguments: Namespace) -> int:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("aiohttp.server").addFilter(_without_request_bytes)
    asyncio.run(serve(load_config(), config_path(), autostarted=arguments.autostarted))
    return 0
