"""Calls that the tests make on a broker."""

import json
import subprocess
import sys
from concurrent.futures import Future
from threading import Thread

from gpu_broker.cancellable import CancellableSession
from rig.parts import ROOT, RigError
from rig.running import until

COMMAND = (sys.executable, str(ROOT / "gpu_broker" / "launch.py"))


def background(work, *arguments, **options):
    future = Future()

    def run():
        try:
            future.set_result(work(*arguments, **options))
        except Exception as error:  # noqa: BLE001
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


def call(method, url, body=None, **options):
    with CancellableSession() as line:
        return line.request(method, url, json=body, **{"timeout": 200, "allow_redirects": False} | options)


def chat_body(model, text="hi", **more):
    return {"model": model, "messages": [{"role": "user", "content": text}]} | more


def said(reply):
    """Return the text of a whole answer in Ollama's form."""
    lines = [json.loads(line) for line in reply.text.splitlines()]
    assert reply.status_code == 200 and lines[-1].get("done"), reply.text
    return "".join(line["message"]["content"] for line in lines)


def acquire(broker, **terms):
    reply = broker.post("/v1/leases", {"client": "test", "ttl_s": 300} | terms)
    assert reply.status_code == 201, reply.text
    return reply.json()


def release(broker, lease):
    assert call("DELETE", f"{broker.url}/v1/leases/{lease['id']}").status_code == 204


def queued(broker, count=1):
    return until(lambda: len(queue := broker.get("/v1/status")["queue"]) == count and queue, f"{count} are queued")


def settled(broker):
    """Wait until nothing is held or owed. A restore that is only put off for a next prompt is asked for."""

    def left():
        status = broker.get("/v1/status")
        is_put_off = any(debt["reason"] == "more_coming" for debt in status["owed"])
        if is_put_off and not any(device["leftovers"] for device in status["devices"]):
            broker.post("/v1/restore")
        return {part: status[part] for part in ("leases", "owed", "queue") if status[part]}

    try:
        until(lambda: not left(), "nothing is held or owed")
    except RigError as error:
        raise RigError(f"{error}. There is still {left()}") from None


def notices(broker, kind):
    return [notice["text"] for notice in broker.get("/v1/status")["notices"] if notice["type"] == kind]


def command(broker, *arguments, **options):
    return subprocess.run(
        [*COMMAND, *arguments], env=broker.env, capture_output=True, encoding="utf-8", check=False, **options
    )
