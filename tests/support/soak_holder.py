"""A holder for the soak. It prints a line for each lease, and for each model that it finds loaded under one."""

import contextlib
import sys
import time

import requests

from gpu_broker.client import BrokerError, Client

broker, ollama, router = sys.argv[1:]
client, http = Client(broker), requests.Session()
http.trust_env = False


def loaded():
    names = []
    with contextlib.suppress(requests.RequestException):
        names += [model["name"] for model in http.get(f"{ollama}/api/ps", timeout=1).json()["models"]]
    with contextlib.suppress(requests.RequestException):
        models = http.get(f"{router}/models", timeout=1).json()["data"]
        names += [model["id"] for model in models if model["status"]["value"] != "unloaded"]
    return names


while True:
    with contextlib.suppress(BrokerError), client.lease("soak", device="host", ttl_s=1.5, wait_s=60) as lease:
        print("lease", flush=True)
        for _ in range(8):
            names = loaded()
            client.call("POST", f"/v1/leases/{lease.id}/renew")  # raises if the lease had ended by then
            if names:
                print("violation", names, flush=True)
            time.sleep(0.1)
    time.sleep(0.7)
