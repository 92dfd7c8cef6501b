"""A changed config, a stop and a replacement refuse nobody."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys

import pytest

from gpu_broker.client import Client
from rig import parts
from rig.running import free_port, server_table, until
from support.calls import acquire, background, call, chat_body, command, notices, queued, release, said, settled
from support.ollama import CHAT, VISION, Ollama
from support.proxied import held_chat, hold_answers, with_constants
from support.started import end_started, pid_of


def status(broker):
    return broker.get("/v1/status")


def change(broker, config):
    before = len(notices(broker, "config"))
    broker.configure(config)
    return until(lambda: notices(broker, "config")[before:], "the change is noticed")[-1]


def is_closed(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def start_answer(world):
    """Return an answer that is under way, and the gate that lets it end."""
    gate = hold_answers(world.ollama, lambda body: body["messages"][0]["content"] == "long")
    answer = world.chat(text="long")
    until(gate.reached.is_set, "the answer begins")
    return answer, gate


def test_moved_server_new_port_and_new_rules_are_applied_under_a_held_chat(world):
    world.ollama.load(CHAT, keep_alive=-1)
    broker, moved = world.serve(), world.enter_context(Ollama(world.cards, world.ollama.device))
    lease, held, port = acquire(broker), world.chat(), free_port()
    queued(broker)
    window = '[[schedule]]\nfrom = "0:00"\nto = "0:00"\nprefer = "ollama"\n'
    change(broker, "hold_s = 0.1\n" + server_table("ollama", "ollama", moved.url, f"listen = {port}") + window)
    assert status(broker)["preferred"] == "ollama" and status(broker)["proxied_for_others"]
    assert call("POST", f"http://127.0.0.1:{port}/api/chat", chat_body(VISION)).status_code == 503
    release(broker, lease)
    assert said(held.result()) and moved.resident[CHAT]["pinned"] and not world.ollama.resident


@pytest.mark.slow
def test_server_that_leaves_the_config_finishes_what_it_began(world):
    world.ollama.load(VISION)
    lease, held = acquire(broker := world.serve()), world.chat()
    queued(broker)
    change(broker, "[servers]")
    assert world.chat().result().status_code == 404 and status(broker)["servers"] == []
    release(broker, lease)
    settled(broker)
    assert said(held.result()) and VISION in world.ollama.resident
    change(broker, "turn_s = 0\n[servers]")  # by which time it has been dropped
    assert not acquire(broker)["evicted"]


def test_mistakes_leave_the_last_good_config_in_force_until_they_are_mended(world):
    broker = world.serve()
    good, taken = broker.config.read_text(), socket.create_server(("127.0.0.1", 0))
    port = taken.getsockname()[1]
    for text, named in (("", "is empty"), (good[:-9], "has a mistake"), (f"{good}listen = {port}", "has that port")):
        broker.config.write_text(text)
        until(lambda named=named: named in (status(broker)["config_problem"] or ""), named)
        assert said(world.chat().result())
    taken.close()
    until(lambda: not status(broker)["config_problem"], "the port is taken over")
    assert call("GET", f"http://127.0.0.1:{port}/").ok


@pytest.mark.slow
def test_lease_is_still_renewed_at_the_old_port_and_journalled_in_the_new_folder(world):
    broker = world.serve()
    lease, old, old_port = acquire(broker), Client(broker.url), broker.port
    broker.port, broker.state = free_port(), world.folder / "moved"
    change(broker, server_table("ollama", "ollama", world.ollama.url))
    assert old.call("POST", f"/v1/leases/{lease['id']}/renew") == {"recalled": False}
    assert lease["id"] in (broker.state / "journal.json").read_text()
    release(broker, lease)
    until(lambda: is_closed(old_port), "the old port is closed")
    assert call("GET", f"http://127.0.0.1:{broker.port}/healthz").ok


def test_stopping_broker_serves_on_during_a_stream_and_the_next_waits_for_its_port(world):
    broker = world.serve()
    old = broker.process
    answer, gate = start_answer(world)
    broker.post("/v1/stop") if sys.platform == "win32" else old.terminate()
    until(lambda: status(broker)["stopping"], "it is stopping")
    broker.start()
    assert said(world.chat().result()) and pid_of(broker) == old.pid
    gate.open()
    assert said(answer.result()) and old.wait(30) == 0
    until(lambda: pid_of(broker) == broker.process.pid, "the next has taken over")
    assert status(broker)["proxied_for_others"]


@pytest.mark.parametrize(("query", "answer"), [("?successor=1", 200), ("?now=1", 503)])
def test_stop_for_a_successor_serves_held_chats_first(world, query, answer):
    lease, held = acquire(broker := world.serve()), world.chat()
    queued(broker)
    broker.post(f"/v1/stop{query}")
    if answer == 200:
        release(broker, lease)
    assert held.result().status_code == answer and broker.process.wait(30) == 0


@pytest.mark.parametrize("headers_come_first", [False, True])
def test_comfyuis_own_requests_do_not_count_as_proxying_for_someone(world, headers_come_first):
    broker, body = world.serve(), json.dumps(chat_body(CHAT)).encode()
    head = f"POST /proxy/ollama/api/chat HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    with socket.create_connection(("127.0.0.1", broker.port)) as own:
        own.sendall(head * headers_come_first)
        said(world.chat(headers={"X-Restore": "no"}).result())
        source = {"X-Source-Port": str(own.getsockname()[1])}
        broker.post("/v1/calls/ollama/api/chat", chat_body(CHAT), headers=source)
        own.sendall(body if headers_come_first else head + body)
        assert b" 200 " in own.recv(100)
    assert not status(broker)["proxied_for_others"]


@pytest.fixture
def copy(world):
    """The broker's files in a folder where they can be changed."""
    folder = shutil.copytree(parts.ROOT / "gpu_broker", world.folder / "pack" / "gpu_broker")
    world.broker.command = (world.broker.command[0], folder / "launch.py", "serve", "--autostarted")
    return folder


@pytest.mark.parametrize("ports", [pytest.param("stay open", marks=pytest.mark.posix), "may close for a moment"])
def test_restart_runs_the_changed_files_under_an_idle_lease(world, copy, ports):
    world.ollama.load(CHAT, keep_alive=-1)
    broker = world.serve()
    world.callback(end_started, broker)
    lease, before = Client(broker.url).acquire("comfyui"), status(broker)["code"]["digest"]
    lease.set_idle(True)
    (copy / "config" / "units.py").write_text((copy / "config" / "units.py").read_text() + "\n")
    restart = background(command, broker, "restart")
    while ports == "stay open" and not restart.done():
        assert call("GET", f"{world.proxy}/api/tags").ok and broker.get("/proxy/ollama/api/tags")  # new and kept
    assert "has taken over" in restart.result().stdout and status(broker)["code"]["digest"] != before
    assert [it["id"] for it in status(broker)["leases"]] == [lease.id] and not lease.lost
    lease.release()
    until(lambda: CHAT in world.ollama.resident, "the restore")


def test_broker_whose_new_files_would_not_start_stays(world, copy):
    broker = world.serve()
    (copy / "service" / "proxy" / "relay.py").write_text("import a_new_requirement")
    assert "a_new_requirement" in command(broker, "restart").stderr and said(world.chat().result())


@pytest.mark.slow
def test_successor_from_other_files_takes_over_after_the_stream(world, copy):
    broker = world.serve()
    world.callback(end_started, broker)
    answer, gate = start_answer(world)
    script = parts.ROOT / "gpu_broker" / "launch.py"
    successor = subprocess.Popen([broker.command[0], script, "serve", f"--replace={pid_of(broker)}"], env=broker.env)
    world.callback(successor.kill)
    until(lambda: status(broker)["stopping"], "it is asked to make way")
    gate.open()
    until(lambda: pid_of(broker) == successor.pid, "it takes over")
    assert said(answer.result())


@pytest.mark.parametrize("route", [pytest.param("/v1/restart", marks=pytest.mark.slow), "/v1/stop"])
def test_half_a_post_keeps_no_broker_from_leaving(world, route):
    with_constants(world, "proxy.under_way", STALLED_S=0.2)
    broker = world.serve()
    world.callback(end_started, broker)
    with held_chat(broker, "x" * 5000, missing=10) as half:
        said(world.chat().result())
        broker.post(route)
        with contextlib.suppress(ConnectionResetError):
            assert half.recv(1) == b""


def test_post_that_is_still_coming_is_answered_by_a_broker_that_leaves(world):
    with_constants(world, "proxy.under_way", STALLED_S=600)
    broker = world.serve()
    with held_chat(broker, missing=3) as slow:
        said(world.chat().result())
        broker.post("/v1/stop")
        assert said(world.chat().result())
        slow.sendall(b"}]}")
        assert b" 200 " in slow.recv(100)


@pytest.mark.parametrize(
    ("config", "host", "named"),
    [
        ("[servers]", "{broker}/proxy/ollama", "OLLAMA_HOST names VRAM Broker"),
        (
            "[servers.o]\nkind = 'ollama'\nurl = '127.0.0.1:{free}'\nlisten = {ollama}",
            "",
            "Expose Ollama to the network",
        ),
        ("[servers.o]\nkind = 'ollama'\nurl = '127.0.0.1:{ollama}'\nlisten = {free}", "", "service install"),
    ],
)
def test_doctor_checks_the_recipes(world, config, host, named):
    broker = world.broker
    names = {"broker": broker.url, "ollama": world.ollama.port, "free": free_port()}
    broker.configure(config.format(**names))
    broker.env |= {"OLLAMA_HOST": host.format(**names), "HOME": str(world.folder), "XDG_CONFIG_HOME": str(world.folder)}
    assert named in command(broker, "doctor", "--json").stdout


@pytest.mark.slow
def test_doctor_tells_ollama_on_the_brokers_port_from_the_proxy_on_ollamas(world):
    broker = world.serve(f"listen = {free_port()}")
    assert "Ollama itself" not in command(broker, "doctor").stdout
    broker.stop()
    broker.config.write_text(f"listen = {world.ollama.port}\n[servers]")
    assert "Ollama has taken VRAM Broker's port" in command(broker, "doctor").stdout


@pytest.mark.slow
def test_found_server_is_put_in_the_config_and_taken_out_again_with_its_debt(world):
    world.ollama.load(CHAT, keep_alive=-1)
    found = f"discover = ['{world.ollama.url}']"
    lease = acquire(broker := world.serve(config=found))
    for config in (server_table("ollama", "ollama", world.ollama.url), found):
        change(broker, config)
        assert [it["name"] for it in status(broker)["servers"]] == ["ollama"] and status(broker)["owed"]
    release(broker, lease)
    until(lambda: CHAT in world.ollama.resident, "the restore")


@pytest.mark.slow
def test_listen_changes_its_host_on_the_same_port(world):
    broker = world.serve()
    broker.config.write_text(broker.config.read_text().replace("listen = '127.0.0.1", "listen = '127.0.0.2"))
    until(lambda: is_closed(broker.port), "the old address is given up")
    until(lambda: "in force" in broker.log.read_text(), "the change")
    assert call("GET", f"http://127.0.0.2:{broker.port}/proxy/ollama/").ok


@pytest.mark.parametrize("route", ["/v1/restart", "/v1/stop"])
@pytest.mark.slow
def test_caller_that_has_connected_and_is_slow_to_ask_is_answered_by_a_broker_that_leaves(world, route):
    with_constants(world, "http.http_server", FIRST_REQUEST_S=600)
    broker = world.serve()
    world.callback(end_started, broker)
    with socket.create_connection(("127.0.0.1", broker.port), 1) as slow:
        broker.post(route)
        with pytest.raises(TimeoutError):
            slow.recv(1)
        slow.settimeout(60)
        slow.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
        assert b" 200 " in slow.recv(100)
