"""A systemd user unit. Lingering makes it start at boot, with nobody logged in."""

from __future__ import annotations

import contextlib
import getpass
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import platformdirs

from ...config.config_file import config_path
from ...errors import UserError
from .. import invocation
from ..files import write_whole
from .entry import Entry, run_tool, written

NAME = "vram-broker.service"
OURS = '# Written by "vram-broker service install", which writes it again. Use "systemctl --user edit" for changes.'
LINGERS = "# Lingering was turned on for this unit, and is turned off when it is uninstalled."
UNIT = """{header}
[Unit]
Description=VRAM Broker
ConditionPathExists={script}
StartLimitIntervalSec=0

[Service]
ExecStart={command}
{environment}EnvironmentFile=-{variables}
Restart=on-failure
RestartSec=2
# Stopping finishes the chats. A server that a start command brought back must outlive the broker.
TimeoutStopSec=120
KillMode=process

[Install]
WantedBy=default.target
"""


def _literal(text: object) -> str:
    if re.search(r"[\x00-\x1f\x7f]", str(text)):
        raise UserError(f"{text!a} holds a control character, which a systemd unit cannot. Rename it.")
    return str(text).replace("%", "%%")


def _quoted(text: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", _literal(text)) + '"'


def unit_text(command: Sequence[str], environment: Mapping[str, str], *, lingers: bool) -> str:
    if re.search(r"[\"'\\]", command[0]):  # systemd takes these in an argument, but not in the program's path
        command = ["/usr/bin/env", *command]
    return UNIT.format(
        header=f"{OURS}\n{LINGERS}" if lingers else OURS,
        script=_literal(invocation.SCRIPT),
        command=" ".join([_quoted(command[0]), *(_quoted(word.replace("$", "$$")) for word in command[1:])]),
        environment="".join(f"Environment={_quoted(f'{name}={value}')}\n" for name, value in environment.items()),
        variables=_literal(config_path().with_name("environment")),
    )


def _systemctl(*arguments: str) -> str:
    # After su or sudo the user's manager is there, but the way to it is not set.
    runtime = {"XDG_RUNTIME_DIR": f"/run/user/{Path.home().stat().st_uid}"}
    return run_tool("systemctl", "--user", *arguments, env=runtime | dict(os.environ))


def _loginctl(*arguments: str) -> str | None:
    with contextlib.suppress(UserError):
        return run_tool("loginctl", "--no-ask-password", *arguments, getpass.getuser())
    return None


class Unit(Entry):
    def __init__(self) -> None:
        self._path = platformdirs.user_config_path() / "systemd" / "user" / NAME

    @property
    def place(self) -> str:
        return str(self._path)

    def _text(self) -> str:
        with contextlib.suppress(OSError):
            return os.fsdecode(self._path.read_bytes())
        return ""

    def is_installed(self) -> bool:
        return bool(self._text())

    def install(self, command: Sequence[str], environment: Mapping[str, str]) -> list[str]:
        before = self._text()
        notes = []
        unit_text(command, environment, lingers=False)  # fail before anything is changed
        lingered = _loginctl("show-user", "--property=Linger") == "Linger=yes"
        turned_on = not lingered and _loginctl("enable-linger") is not None
        text = unit_text(command, environment, lingers=turned_on or LINGERS in before)
        try:
            with written(self._path, os.fsencode(text)):
                _systemctl("daemon-reload")
                _systemctl("enable", NAME)
                _systemctl("--no-block", "start" if before in ("", text) else "restart", NAME)
        except UserError as error:
            if turned_on:
                _loginctl("disable-linger")
            if not before:
                (self._path.parent / "default.target.wants" / NAME).unlink(missing_ok=True)
            raise UserError(
                f"{error} Nothing was installed. This needs systemd's user manager; without one, have your init system "
                f'or a "@reboot" line of cron run: {invocation.as_typed("serve", "--at-login")}'
            ) from None
        if before and OURS not in before:
            kept = self._path.with_name(f"{NAME}.bak")
            write_whole(kept, os.fsencode(before))
            notes.append(f"The unit that was there is kept as {kept}.")
        if lingered or turned_on:
            return [*notes, "It starts at boot too, with nobody logged in."]
        return [*notes, f"To start it with nobody logged in, run: sudo loginctl enable-linger {getpass.getuser()}"]

    def uninstall(self) -> None:
        text = self._text()
        for arguments in (("disable", NAME), ("--no-block", "stop", NAME)):
            with contextlib.suppress(UserError):  # with no manager to ask, the files are all that there is
                _systemctl(*arguments)
        (self._path.parent / "default.target.wants" / NAME).unlink(missing_ok=True)
        if OURS in text:
            self._path.unlink()
        else:
            self._path.replace(self._path.with_name(f"{NAME}.bak"))
        with contextlib.suppress(UserError):
            _systemctl("daemon-reload")
        if LINGERS in text:
            _loginctl("disable-linger")
