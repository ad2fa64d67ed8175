"""A daemon's connection: made again when lost, never waited on for long, and listening."""

import os
import selectors
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psycopg
from psycopg import sql

from scheduler.model.errors import Contended, Unavailable
from scheduler.store.connection import Connection, connect, require_schema, translated

# Keepalives miss a proxy or a server that acknowledges packets but never answers. This is above
# the daemons' statement timeout, so that a slow statement fails with its own cause.
PATIENCE = 12.0


class Link:
    """For one thread, except `wake` and `sever`."""

    def __init__(self, url: str, name: str) -> None:
        self.generation = 0  # rises with each connection: what was cached before is void
        self._url, self._name = url, name
        self._conn: Connection | None = None
        self._socket: socket.socket | None = None
        self._channels: set[str] = set()
        self._subscribed: set[str] = set()
        self._heard: set[str] = set()
        self._deadline: float | None = None
        self._closed = threading.Event()
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._woken, selectors.EVENT_READ)
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    @contextmanager
    def use(self, patience: float = PATIENCE) -> Iterator[Connection]:
        try:
            with translated():
                conn = self._conn or self._connect()
                self._deadline = time.monotonic() + patience
                for channel in self._channels - self._subscribed:
                    conn.execute(sql.SQL("LISTEN {}").format(sql.Identifier(channel)))
                    self._subscribed.add(channel)
                yield conn
        except BaseException as error:
            if isinstance(error, Contended) and self._conn:
                with suppress(psycopg.Error):
                    self._conn.rollback()
            else:
                self._disconnect()
            if isinstance(error, Unavailable) and self._overdue():
                raise Unavailable(f"the database did not answer in {patience:g} s") from error
            raise
        finally:
            self._deadline = None

    def listen(self, channel: str) -> None:
        self._channels.add(channel)

    def wait(self, seconds: float) -> set[str]:
        """Sleep until notified or woken, for `seconds` at most. Returns the payloads heard."""
        for key, _ in self._selector.select(0 if self._heard else max(seconds, 0)):
            if key.fileobj is self._woken:
                self._woken.recv(4096)
            elif self._conn:
                try:
                    self._conn.pgconn.consume_input()
                    while notice := self._conn.pgconn.notifies():
                        self._heard.add(notice.extra.decode())
                except psycopg.Error:
                    self._disconnect()
        heard, self._heard = self._heard, set()
        return heard

    def wake(self) -> None:
        with suppress(OSError):  # already woken, or closed
            self._waker.send(b"!")

    def sever(self) -> None:
        """Make whatever is waiting for the server fail now."""
        if sock := self._socket:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._closed.set()
        self._disconnect()
        for resource in (self._selector, self._woken, self._waker):
            resource.close()

    def _connect(self) -> Connection:
        conn = self._conn = connect(self._url, self._name, writable=True)
        # A descriptor of our own, which cannot be reused for something else under `sever`.
        self._socket = socket.socket(fileno=os.dup(conn.fileno()))
        self._selector.register(self._socket, selectors.EVENT_READ)
        conn.add_notify_handler(lambda notice: self._heard.add(notice.payload))
        self._deadline = time.monotonic() + PATIENCE
        require_schema(conn)
        self.generation += 1
        return conn

    def _disconnect(self) -> None:
        if self._conn and self._socket:
            self._selector.unregister(self._socket)
            self._socket.close()
            self._conn.close()
        self._conn = self._socket = None
        self._subscribed.clear()

    def _overdue(self) -> bool:
        deadline = self._deadline
        return deadline is not None and time.monotonic() > deadline

    def _watch(self) -> None:
        while not self._closed.wait(0.5):
            if self._overdue():
                self.sever()
