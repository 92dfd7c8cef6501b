"""A few real ComfyUIs on simulated cards serve most tests. Each test gives them a new broker, on the same port."""

import contextlib
import functools
import os
import shutil

import pytest

from rig.card.books import Books
from rig.card.cards import BIG, SIZES_MIB, SMALL, Cards
from rig.running import ComfyUI, until
from support.crowd import with_other_packs, with_short_clip
from support.forked import ForkedBroker
from support.stage import NO_AUTOSTART, Stage

NEWEST, OLDEST = "0.30.0", "0.16.3"


@pytest.fixture(scope="session")
def shared_broker(tmp_path_factory):
    return ForkedBroker(tmp_path_factory.mktemp("broker"), f"{NO_AUTOSTART}[servers]")


@pytest.fixture(scope="session")
def books(tmp_path_factory):
    """For a ComfyUI that sees the large card, and for one that sees the small one too. `seat` puts yours there."""
    cards = Cards(tmp_path_factory.mktemp("cards") / "ledger", dict(SIZES_MIB))
    return Books(cards, [BIG]), Books(cards, [BIG, SMALL])


@pytest.fixture(scope="session")
def started(tmp_path_factory, shared_broker, books):
    """Each kind of ComfyUI is started once, and runs on while another is in use."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(version, cards):
            comfy = ComfyUI(tmp_path_factory.mktemp("comfyui"), shared_broker.config, version=version)
            with_other_packs(with_short_clip(comfy))
            comfy.env["TEST_SERVER_KEY"] = "the-key"
            # So that a test of the start at login can bring its own systemctl, and reaches no other.
            comfy.env["XDG_CONFIG_HOME"] = str(comfy.folder / "config-home")
            comfy.env["PATH"] = f"{comfy.folder / 'bin'}{os.pathsep}{comfy.env['PATH']}"
            return stack.enter_context(books[cards - 1].seat(comfy) if cards else comfy)

        yield start


@pytest.fixture(scope="session")
def shared_comfy(started):
    return started(NEWEST, 1)


@pytest.fixture
def world(tmp_path, shared_broker, books):
    shutil.rmtree(shared_broker.state, ignore_errors=True)
    with Stage(tmp_path, books, shared_broker) as made:
        yield made


def lent(comfy):
    """Give a test a shared ComfyUI, and leave that idle and off the card for the next."""
    logged_before = len(comfy.logged())
    yield comfy
    comfy.post("/queue", {"clear": True})
    comfy.post("/interrupt")
    until(lambda: comfy.post("/vram-broker/free").ok, "ComfyUI is idle and holds no lease")
    assert "VRAM Broker could not" not in comfy.logged()[logged_before:]


@pytest.fixture
def comfy(shared_comfy, world):
    """The newest ComfyUI on one card, with nodes that act as other packs' do."""
    yield from lent(shared_comfy)


@pytest.fixture(params=[NEWEST, pytest.param(OLDEST, marks=pytest.mark.slow)])
def crowded(request, started, world):
    """The same, and in the slower tier the oldest version too."""
    yield from lent(started(request.param, 1))


@pytest.fixture
def two_cards(started, world):
    """A ComfyUI whose cuda:0 is the large card, and whose cuda:1 is the small one."""
    yield from lent(started(NEWEST, 2))


@pytest.fixture
def on_cpu(started, world):
    """A ComfyUI that has no card, and so takes its leases on `host`."""
    yield from lent(started(NEWEST, 0))
