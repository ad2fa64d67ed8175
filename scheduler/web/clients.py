"""A few clients shared by all requests, so that no number of readers can crowd the database."""

from collections.abc import Callable
from queue import Empty, LifoQueue
from typing import TypeVar

from scheduler.client import Client
from scheduler.model.errors import Unavailable

T = TypeVar("T")
CONNECTIONS = 4
PATIENCE = 10.0


class Clients:
    def __init__(self, url: str) -> None:
        self._all = [Client(url) for _ in range(CONNECTIONS)]  # each connects when first used
        self._idle: LifoQueue[Client] = LifoQueue()
        self._connected: set[Client] = set()
        for client in self._all:
            self._idle.put(client)

    def read(self, work: Callable[[Client], T]) -> T:
        try:
            client = self._idle.get(timeout=PATIENCE)
        except Empty:
            raise Unavailable(f"the database did not answer in {PATIENCE:g} s") from None
        try:
            return self._read(client, work)
        finally:
            self._idle.put(client)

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

    def close(self) -> None:
        for client in self._all:
            client.close()
