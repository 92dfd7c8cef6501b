"""How to run the command from this Python and this copy of the package, where nothing may be installed."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

from ..config.environment import variable
from .shells import command_line

SCRIPT = Path(__file__).resolve().parent.with_name("launch.py")
PACK = SCRIPT.parent.parent


def _is_portable() -> bool:
    return Path(sys.executable).parent.name == "python_embeded"


def _flags() -> list[str]:
    """The portable build's Python must not see the packages of the user's other Pythons."""
    return ["-s"] if sys.flags.no_user_site or _is_portable() else []


def arguments() -> list[str]:
    return [sys.executable, *_flags(), str(SCRIPT)]


def python_to_type() -> list[str]:
    """Return this Python, as the program that has a console."""
    program = Path(sys.executable)
    return [str(program.with_name("python.exe") if program.name.lower() == "pythonw.exe" else program), *_flags()]


def as_typed(*more: str) -> str:
    """Return the line that runs the command with these arguments, on the config that this process uses."""
    program = ["vram-broker"] if shutil.which("vram-broker") else [*python_to_type(), str(SCRIPT)]
    config = "" if "--config" in more else variable("VRAM_BROKER_CONFIG")
    named = ["--config", str(Path(config).expanduser().absolute())] if config else []
    return command_line([*program, *named, *more])


def cure_for_missing_package() -> str:
    listed = PACK / "requirements.txt"
    if not listed.is_file():
        return "Install VRAM Broker again."
    return f"Run: {command_line([*python_to_type(), '-m', 'pip', 'install', '-r', str(listed)])}"


def of_comfyui() -> list[str] | None:
    """Return what starts the ComfyUI that the pack is in, unless that is Desktop, whose code lies elsewhere."""
    script = PACK.parent.parent / "main.py"
    if PACK.parent.name != "custom_nodes" or not script.is_file():
        return None
    flags = ["--windows-standalone-build"] if _is_portable() else []
    return [*python_to_type(), str(script), *flags]
