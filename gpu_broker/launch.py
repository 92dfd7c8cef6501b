"""Runs the command by path, with nothing installed.

The portable Windows Python ignores the working folder and PYTHONPATH, so the package is loaded from where this file
lies. That also keeps an unrelated installed `gpu_broker` from being taken for it.
"""

import importlib
import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    folder = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder]
    spec = importlib.util.spec_from_file_location("gpu_broker", folder / "__init__.py")
    assert spec and spec.loader
    sys.modules["gpu_broker"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    sys.exit(importlib.import_module("gpu_broker.cli").main())
