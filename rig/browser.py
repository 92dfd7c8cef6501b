"""ComfyUI's real frontend in headless Chromium."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator

from playwright.sync_api import Page, sync_playwright

from . import parts
from .running import ComfyUI

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
QUIET += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]  # loopback only
SETTINGS = {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False, "Comfy.Workflow.Persist": False}


def chromium() -> str:
    """Return the browser, installing Debian's if this is root on a machine that has none."""
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    if not any(map(shutil.which, names)) and shutil.which("apt-get") and os.geteuid() == 0:
        print("Setting up Chromium ...", flush=True)
        parts.run("apt-get", "update")
        parts.run("apt-get", "install", "-y", "chromium")
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    raise parts.RigError("Chromium was not found. Install it, or set CHROMIUM to its path.")


@contextlib.contextmanager
def frontend(comfy: ComfyUI, width: int = 1600, height: int = 1000) -> Iterator[Page]:
    comfy.post("/settings", SETTINGS).raise_for_status()
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium(), args=QUIET) as browser:
        page = browser.new_page(viewport={"width": width, "height": height})
        page.goto(comfy.url)
        page.wait_for_function(
            "window.app?.graph && document.querySelector('.vram-broker-tab-button')", timeout=120_000
        )
        page.wait_for_timeout(1000)
        page.keyboard.press("Escape")
        yield page
