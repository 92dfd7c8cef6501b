"""A real Windows Python under Wine, and ComfyUI laid out like its portable build. Wine is not Windows."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import io
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from . import parts
from .running import clean_env

PYTHON = "3.12"
COMPILER = "x86_64-w64-mingw32-gcc"
DEBIAN_PACKAGES = ("wine", "wine64", "gcc-mingw-w64-x86-64-win32")
# pip reads markers for the system that it runs on, so what only Windows needs is named: colorama, greenlet.
TEST_PACKAGES = (
    *("anthropic", "av", "colorama", "filelock", "hypothesis", "numpy", "ollama", "openai", "pillow"),
    *("pytest", "pytest-timeout", "requests-mock", "websocket-client"),
)
TORCH = ("torch==2.14.1", "torchvision==0.29.1", "torchaudio==2.11.1", "torchsde", "kornia", "spandrel")
TORCH_NEEDS = ("colorama", "fsspec", "greenlet", "httpx", "jinja2", "kornia_rs", "networkx", "sympy", "trampoline")
SETTINGS = {
    "WINEARCH": "win64",
    "WINEDEBUG": "-all",
    "LC_ALL": "C.UTF-8",
    # numpy needs Microsoft's ucrtbase, which conda ships. Python's platform module crashes Wine 8's WMI.
    "WINEDLLOVERRIDES": "ucrtbase=n,b;wbemprox,winedbg.exe,winemenubuilder.exe,mscoree,mshtml=d",
    "KMP_AFFINITY": "disabled",  # torch's OpenMP asks for NUMA calls that Wine 8 lacks
}
NOT_PASSED_ON = ("DISPLAY", "WAYLAND_DISPLAY", "PYTHONDONTWRITEBYTECODE", "PYTHONPATH", "VIRTUAL_ENV", "TMPDIR")
ADDR_NO_RANDOMIZE = 0x40000
# Every wheel that is built with a recent Rust imports this, and Wine 8 lacks it.
PROCESS_PRNG = """#include <windows.h>
#include <ntsecapi.h>
BOOL WINAPI ProcessPrng(PBYTE data, SIZE_T size) { return RtlGenRandom(data, (ULONG)size); }
"""


def _install_wine() -> None:
    def is_there() -> bool:
        return all(map(shutil.which, ("wine", "wineserver", COMPILER)))

    if not is_there():
        parts.debian("Wine", "--no-install-recommends", *DEBIAN_PACKAGES)
    if not is_there():
        raise parts.RigError(f"Wine or MinGW was not found. On Debian, install {' '.join(DEBIAN_PACKAGES)}.")


def _link_or_copy(source: str, target: str) -> None:
    """Share the programs' files. Wine writes to the others."""
    with contextlib.suppress(OSError):
        if not source.endswith((".reg", ".ini", "-timestamp")):
            return os.link(source, target)
    shutil.copy2(source, target)
    return None


def clone(source: Path, target: Path) -> Path:
    shutil.copytree(source, target, symlinks=True, copy_function=_link_or_copy, dirs_exist_ok=True)
    return target


def _bare_python() -> Path:
    def build(folder: Path) -> None:
        parts.conda_create(folder, f"python={PYTHON}", platform="win-64")
        for package in folder.glob("lib/python*/site-packages/*"):  # Wine cannot tell lib from Lib
            package.rename(folder / "Lib" / "site-packages" / package.name)
        shutil.rmtree(folder / "lib", ignore_errors=True)
        for symbols in folder.rglob("*.pdb"):
            symbols.unlink()
        if not (folder / "python.exe").exists():
            raise parts.RigError("conda did not install a Python for Windows.")

    return parts.part(f"windows-python-{PYTHON}", "Python for Windows", build)


def _python_with(name: str, what: str, *installs: tuple[str, ...]) -> Path:
    """Return the folder of a Windows Python with the pack's requirements, built anew when its packages change."""
    requirements = parts.ROOT / "requirements.txt"
    digest = hashlib.sha256(repr(installs).encode() + requirements.read_bytes()).hexdigest()[:12]

    def build(folder: Path) -> None:
        site = clone(_bare_python(), folder) / "Lib" / "site-packages"
        for_windows = (
            *("--no-warn-conflicts", "--target", site),
            *("--platform", "win_amd64", "--python-version", PYTHON, "--only-binary=:all:"),
        )
        parts.pip_install(sys.executable, *for_windows, "-r", requirements, *installs[0])
        for packages in installs[1:]:
            parts.pip_install(sys.executable, *for_windows, "--no-deps", *packages)

    folder = parts.part(f"{name}-{digest}", what, build)
    site, wanted = folder / "Lib" / "sitecustomize.py", Path(__file__).with_name("wine_site.py").read_bytes()
    if not site.exists() or site.read_bytes() != wanted:
        site.write_bytes(wanted)
    return folder


def python_for_tests() -> Path:
    return _python_with("windows-tests", "the tests' packages for Windows", TEST_PACKAGES) / "python.exe"


def python_for_comfyui() -> Path:
    """Return a folder. torch comes apart from the rest, since its markers would ask for Linux's CUDA libraries."""
    apart = ("#", "torch", "kornia", "spandrel", "comfyui-workflow-templates")
    lines = (parts.comfyui() / "requirements.txt").read_text().splitlines()
    packages = (*(line for line in lines if line and not line.startswith(apart)), *TORCH_NEEDS)
    return _python_with("windows-comfyui", "PyTorch and ComfyUI's packages for Windows (1.5 GB)", packages, TORCH)


def pass_on(process: subprocess.Popen[bytes], target: IO[bytes]) -> None:
    """Copy a program's output as it comes, until its pipe is closed."""
    assert isinstance(process.stdout, io.BufferedReader)
    with process.stdout as pipe:
        while piece := pipe.read1():
            target.write(piece)
            target.flush()


def _place_no_heap_at_random() -> None:
    """This holds for all that the calling thread starts from now on, as under `setarch -R`.

    Debian's Wine has no preloader to keep 0x7ffe0000 free. Once in some thousand starts a heap lands there, and the
    program fails to start with "Internal error".
    """
    ctypes.CDLL(None).personality(ADDR_NO_RANDOMIZE)


class Wine:
    """One prefix: a Windows of its own, with its own registry, home folder and processes."""

    def __init__(self, prefix: Path) -> None:
        self.prefix, self.drive = prefix, prefix / "drive_c"
        self.env = {name: value for name, value in clean_env().items() if name not in NOT_PASSED_ON}
        self.env |= SETTINGS | {"WINEPREFIX": str(prefix)}
        self._first_process = contextlib.ExitStack()
        _place_no_heap_at_random()

    def path(self, path: Path) -> str:
        """Return a path as Windows programs name it."""
        whole = f"C:/{path.relative_to(self.drive)}" if path.is_relative_to(self.drive) else f"Z:{path}"
        return whole.replace("/", "\\")

    def start(
        self, *command: str | Path, env: Mapping[str, str] = {}, cwd: Path | None = None
    ) -> subprocess.Popen[bytes]:
        """Its output is a pipe, since Python cannot start with a Unix file for that."""
        return subprocess.Popen(
            ["wine", *command],
            env=self.env | dict(env),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def tool(self, *command: str) -> None:
        """Run one of Wine's own programs, whose services would keep a pipe open."""
        nowhere = subprocess.DEVNULL
        if subprocess.call(command, env=self.env, stdin=nowhere, stdout=nowhere, stderr=nowhere, timeout=600):
            raise parts.RigError(f"{' '.join(command)} failed in {self.prefix}.")

    def boot(self) -> None:
        """Keep the prefix running between programs.

        Its first process stays, as Windows' process 0 does. Wine would hand that id out again, and psutil takes the
        process with the lowest id to have no parent.
        """
        self.tool("wineserver", "--persistent")
        pipe = subprocess.PIPE
        shell = subprocess.Popen(["wine", "cmd"], env=self.env, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        self._first_process.enter_context(shell)
        if not (shell.stdout and shell.stdout.readline()):
            raise parts.RigError(f"Wine did not start in {self.prefix}.")

    def shut_down(self) -> None:
        """End every process of this prefix, and no other."""
        subprocess.call(["wineserver", "--kill"], env=self.env)
        self.tool("wineserver", "--wait")
        self._first_process.close()


def _build_library(source: str, library: Path) -> None:
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "library.c")).write_text(source)
        parts.run(COMPILER, "-shared", "-s", "-o", library, file)


def new_prefix() -> Path:
    """Return a prefix that has never run anything, to be cloned."""

    def build(prefix: Path) -> None:
        wine = Wine(prefix)
        wine.tool("wine", "wineboot", "--init")
        wine.tool("wine", "winecfg", "-v", "win10")
        wine.tool("wineserver", "--wait")
        for link in filter(Path.is_symlink, list(prefix.glob("drive_c/users/*/*"))):  # into the real home folder
            link.unlink()
            link.mkdir()
        if not (library := wine.drive / "windows" / "system32" / "bcryptprimitives.dll").exists():
            _build_library(PROCESS_PRNG, library)

    _install_wine()
    return parts.part("wine-prefix", "a Wine prefix", build)


@contextlib.contextmanager
def running() -> Iterator[Wine]:
    """Yield a prefix for one run, with the simulated cards' driver built, since there is no compiler inside."""
    template = new_prefix()
    with tempfile.TemporaryDirectory(prefix="wine-run-", dir=parts.CACHE) as folder:
        wine = Wine(clone(template, Path(folder)))
        driver = wine.drive / "cards" / "System32" / "nvml.dll"
        _build_library((parts.ROOT / "rig" / "card" / "nvml.c").read_text(), driver)
        wine.env["SIMCARD_WINDIR"] = wine.path(driver.parent.parent)
        try:
            wine.boot()
            yield wine
        finally:
            wine.shut_down()
