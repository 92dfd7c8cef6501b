"""Simulated cards, a stand-in Ollama and a real broker process."""

from contextlib import ExitStack

from rig.card.cards import BIG, SIZES_MIB, Cards
from rig.running import server_table

from .calls import background, call, chat_body
from .forked import ForkedBroker
from .ollama import CHAT, Ollama


class World(ExitStack):
    def __init__(self, folder, broker=None, cards=None):
        super().__init__()
        self.folder = folder
        self.cards = cards or Cards(folder / "ledger", dict(SIZES_MIB))
        self.ollama = self.enter_context(Ollama(self.cards, BIG))
        self.broker = broker or ForkedBroker(folder / "broker", "[servers]")
        self.broker.env |= self.cards.driver_env()
        self.proxy = f"{self.broker.url}/proxy/ollama"
        self.callback(self._check_log)
        self.callback(self.broker.stop)

    def _check_log(self):
        logged = self.broker.logged() if self.broker.log.exists() else ""
        assert "Traceback" not in logged, logged[logged.index("Traceback") - 300 :][:4000]

    def serve(self, server="", top="", *, config=None, **env):
        """Start the broker. `server` continues [servers.ollama]; `config` replaces it all."""
        self.broker.configure(config or f"{top}\n{server_table('ollama', 'ollama', self.ollama.url, server)}")
        self.broker.env |= env
        self.broker.start()
        return self.broker

    def chat(self, model=CHAT, text="hi", headers=None, **more):
        return background(call, "POST", f"{self.proxy}/api/chat", chat_body(model, text, **more), headers=headers)
