"""What these nodes share."""

import functools
import sys
import time

import comfy.model_management as management

ANY, TEXT, NUMBER = ("*",), ("STRING", {"default": ""}), ("INT", {"default": 0, "max": 1 << 40})
gates_reached, gates_opened = set(), set()


def wait_at(gate):
    """Stand still until the test opens the gate, or presses Cancel."""
    gates_reached.add(gate)
    while gate not in gates_opened:
        management.throw_exception_if_processing_interrupted()
        time.sleep(0.01)


def work_until(gate):
    """Compute until the test opens the gate, with no look at Cancel. A failed test never opens it."""
    gates_reached.add(gate)
    limit = time.monotonic() + 120
    while gate not in gates_opened and time.monotonic() < limit:
        sum(range(10_000))


@functools.cache
def the_packs(module):
    """Return one of VRAM Broker's modules. Only the tests' own routes look there."""
    return next(one for name, one in list(sys.modules.items()) if name.endswith(f".server_ext.{module}"))


class Node:
    FUNCTION, RETURN_TYPES, TAKES = "run", ("STRING",), ()

    @classmethod
    def INPUT_TYPES(cls):
        widgets = {"url": TEXT, "llm": TEXT, "how": TEXT, "seed": NUMBER, "mib": NUMBER, "after": ANY, "gate": TEXT}
        return {"required": {}, "optional": widgets | {kind.lower(): (kind,) for kind in cls.TAKES}}
