"""NVIDIA cards, through NVML, which costs no video memory. A card's id is its UUID."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from ..config.units import MIB
from ..core.facts import Reading

RETRY_S = 5, 0.25  # for a driver that has never worked, and for one that has


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


class Nvidia:
    """The driver may be absent, arrive late or fail midway, so it is opened again after every failure."""

    def __init__(self) -> None:
        self.problem = ""
        self.driver = ""
        self.shares_host = False  # a chip has unified memory, and so is `host`
        self._nvml: Any = None
        self._retry_at = 0.0

    def _open(self) -> Any:
        if self._nvml is None and time.monotonic() >= self._retry_at:
            self._retry_at = time.monotonic() + RETRY_S[bool(self.driver)]
            try:
                import pynvml
            except ImportError:
                self.problem = "the nvidia-ml-py package is not installed"
                return None
            try:
                pynvml.nvmlInit()
                self.driver = _text(pynvml.nvmlSystemGetDriverVersion())
                self._nvml = pynvml
                self.problem = ""
            except pynvml.NVMLError as error:
                self.problem = str(error)
        return self._nvml

    def _handles(self) -> dict[str, Any]:
        nvml = self._open()
        handles = {}
        if nvml is None:
            return {}
        try:
            count = nvml.nvmlDeviceGetCount()
        except nvml.NVMLError as error:
            self._nvml = None
            self.problem = str(error)
            self._retry_at = 0.0
            with contextlib.suppress(nvml.NVMLError):
                nvml.nvmlShutdown()
            return {}
        for index in range(count):
            with contextlib.suppress(nvml.NVMLError):
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                handles[_text(nvml.nvmlDeviceGetUUID(handle))] = handle
        return handles

    def read(self) -> list[Reading]:
        readings = []
        for uuid, handle in self._handles().items():
            nvml = self._nvml
            name = uuid
            try:
                name = _text(nvml.nvmlDeviceGetName(handle))
                memory = nvml.nvmlDeviceGetMemoryInfo(handle)
                readings.append(Reading(uuid, name, memory.total // MIB, memory.free // MIB))
            except nvml.NVMLError as error:
                if error.value == nvml.NVML_ERROR_NOT_SUPPORTED:
                    self.shares_host = True
                else:
                    readings.append(Reading(uuid, name))
        return readings

    def processes(self) -> dict[int, dict[str, int]]:
        """Return the MiB that each process holds on each card, or nothing if any card keeps that to itself."""
        held: dict[int, dict[str, int]] = {}
        for uuid, handle in self._handles().items():
            try:
                for process in self._nvml.nvmlDeviceGetComputeRunningProcesses(handle):
                    if process.usedGpuMemory is None:
                        return {}
                    held.setdefault(process.pid, {})[uuid] = process.usedGpuMemory // MIB
            except self._nvml.NVMLError:
                return {}
        return held
