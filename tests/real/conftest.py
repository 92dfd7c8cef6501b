import pytest

from rig.running import Broker, LlamaRouter, server_table


@pytest.fixture
def broker_for(tmp_path):
    """Start a broker for one real server, which it calls "llm"."""
    brokers = []

    def start(server, kind, more=""):
        brokers.append(Broker(tmp_path / "broker", server_table("llm", kind, server.url, more)))
        brokers[-1].start()
        brokers[-1].proxy = f"{brokers[-1].url}/proxy/llm"
        return brokers[-1]

    yield start
    for broker in brokers:
        broker.stop()
        assert "Traceback" not in broker.log.read_text()


@pytest.fixture
def router(tmp_path):
    with LlamaRouter(tmp_path / "router") as started:
        yield started
