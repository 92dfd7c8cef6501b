"""vram-broker serve"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from argparse import Namespace

from ...config.config_file import ConfigError, config_path, last_good_config, load_config, log_path, token
from ...service import succession
from ...service.app import serve
from ...service.feed import log
from ...system.ports import check_exposure

LOG_BYTES = 1 << 20
LOGIN_S = 120  # at login the network's address, or the config's drive, may not be there yet
RETRY_S = 2


def _without_request_bytes(record: logging.LogRecord) -> bool:
    """aiohttp quotes the bytes of a malformed request, and those may hold a key or a prompt."""
    error = record.exc_info[1] if record.exc_info else None
    return not type(error).__module__.startswith("aiohttp.http_exceptions")


def _log_handler(*, to_file: bool) -> logging.Handler:
    if to_file:
        with contextlib.suppress(OSError):
            path = log_path(last_good_config())
            path.parent.mkdir(parents=True, exist_ok=True)
            return logging.FileHandler(path, "w" if path.exists() and path.stat().st_size > LOG_BYTES else "a", "utf-8")
    return logging.StreamHandler()


def main(arguments: Namespace) -> int:
    if arguments.check:
        check_exposure(load_config(), token(), config_path())
        return 0
    start = succession.Start(autostarted=arguments.autostarted, at_login=arguments.at_login, replaces=arguments.replace)
    handlers = [_log_handler(to_file=start.at_login)]
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", handlers=handlers)
    logging.getLogger("aiohttp.server").addFilter(_without_request_bytes)
    deadline = time.monotonic() + LOGIN_S
    told = ""
    while True:
        try:
            if sockets := asyncio.run(serve(load_config(), config_path(), start)):
                succession.run_again(start, sockets)
            return 0
        except ConfigError as error:
            if not start.at_login or time.monotonic() > deadline:
                raise
            if str(error) != told:
                log.error("%s", error)
            told = str(error)
        time.sleep(RETRY_S)
