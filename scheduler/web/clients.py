"""A few clients shared by all requests, so that no number of readers can crowd the database."""

from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, LifoQueue
from threading import Thread
from typing import TypeVar

from scheduler.client import Client
from scheduler.model.errors import Unavailable

T = TypeVar("T")
CONNECTIONS = 4
PATIENCE = 10.0


class Clients:
    def __init__(self, url: str, patience: float = PATIENCE) -> None:
        self._patience = patience
        self._idle: LifoQueue[Client] = LifoQueue()
        self._connected: set[Client] = set()
        for _ in range(CONNECTIONS):
            self._idle.put(Client(url))  # each connects when it is first used

    def read(self, work: Callable[[Client], T]) -> T:
        """A read that hangs, as behind a migration's locks, keeps its client but not its caller."""
        outcome: Future[T] = Future()

        def run(client: Client) -> None:
            try:
                outcome.set_result(self._read(client, work))
            except Exception as error:
                outcome.set_exception(error)
            finally:
                self._idle.put(client)

        try:
            Thread(target=run, args=[self._idle.get(timeout=self._patience)], daemon=True).start()
            return outcome.result(self._patience)
        except (Empty, TimeoutError):
            raise Unavailable(f"the database did not answer in {self._patience:g} s") from None

    def _read(self, client: Client, work: Callable[[Client], T]) -> T:
        reused = client in self._connected
        self._connected.add(client)
        try:
            return work(client)
        except Unavailable:
            client.close()
            self._connected.remove(client)
            if not reused:
                raise
        return self._read(client, work)  # a connection that broke while idle is no outage
