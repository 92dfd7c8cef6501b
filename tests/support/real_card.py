"""A real NVIDIA card, behind the interface of the simulated ones."""

import subprocess
import sys

from gpu_broker.devices.nvidia import Nvidia
from rig.running import until

HOLD = """
import sys, torch
kept = torch.empty(int(sys.argv[1]) << 20, dtype=torch.uint8, device="cuda")
print(flush=True)
input()
"""


class RealCard:
    """Each owner is a process that holds real video memory."""

    def __init__(self, device):
        self.id, self.runners, self._nvidia = device, {}, Nvidia()
        self.totals = {device: self.reading().total_mib}

    def reading(self):
        return next(reading for reading in self._nvidia.read() if reading.id == self.id)

    def free(self):
        return self.reading().free_mib

    def used(self, device):
        return self.totals[device] - self.free()

    def hold(self, device, owner, mib):
        self.runners[owner] = subprocess.Popen(
            [sys.executable, "-c", HOLD, str(mib)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self.runners[owner].stdout.readline(), "the runner found no room"

    def drop(self, device, owner):
        if runner := self.runners.pop(owner, None):
            runner.kill()
            runner.wait()

    def context_mib(self):
        """Return what an owner takes beyond what it asks for."""
        before = self.free()
        self.hold(self.id, "probe", 1)
        taken = before - self.free()
        self.drop(self.id, "probe")
        until(lambda: self.free() > before - 64, "the probe's memory is back")
        return taken

    def shrink_to(self, mib):
        """Fill the card until about this much is free."""
        if (ballast := self.free() - self.context_mib() - mib) > 0:
            self.hold(self.id, "ballast", ballast)
