"""Brokers that the pack starts, which the tests know by the process id in their status."""

import contextlib

import requests

from rig.running import end_tree


def pid_of(broker):
    with contextlib.suppress(requests.RequestException):
        return broker.get("/v1/status")["pid"]
    return None


def end_started(broker):
    if pid := pid_of(broker):
        end_tree(pid)
