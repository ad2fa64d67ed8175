"""Ends the wait for a server that has gone silent.

Keepalives miss a proxy or a server that acknowledges packets but never answers. One thread, which
lives only while things are being watched, shuts such a socket down; the waiting call then fails.
"""

import math
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psycopg

from scheduler.model.errors import Unavailable
from scheduler.store.connection import Connection

TICK = 0.25
LINGER = 10.0  # starting the thread anew would be a tenth of a small call


class _Watch:
    def __init__(self, conn: Connection, patience: float, ask_server: bool) -> None:
        self.began = time.monotonic()
        self.deadline = self.began + patience
        self.severed = False
        # A descriptor of our own, whose number cannot pass to something else while we hold it.
        self.descriptor = os.dup(conn.fileno())
        self._conn, self._patience, self._ask_server = conn, patience, ask_server

    def judge(self) -> None:
        if self._ask_server and not _is_silent(self._conn):
            self.deadline = time.monotonic() + self._patience
            return
        with _lock, suppress(OSError):
            if self in _watches:
                self.severed = True
                with socket.socket(fileno=os.dup(self.descriptor)) as sock:
                    sock.shutdown(socket.SHUT_RDWR)


_lock = threading.Lock()
_watches: set[_Watch] = set()
_patrol: threading.Thread | None = None
_last_use = 0.0


@contextmanager
def watched(conn: Connection, patience: float, *, ask_server: bool = False) -> Iterator[None]:
    """Give the connection up after `patience` seconds.

    With `ask_server`, the work may take any time for as long as the server answers new connections.
    """
    global _patrol, _last_use
    watch = _Watch(conn, patience, ask_server)
    try:
        with _lock:
            _watches.add(watch)
            _last_use = watch.began
            if not (_patrol and _patrol.is_alive()):  # a fork leaves it behind
                _patrol = threading.Thread(target=_go_round, name="watchdog", daemon=True)
                _patrol.start()
        yield
    except (Unavailable, psycopg.OperationalError) as error:
        if watch.severed:
            waited = time.monotonic() - watch.began
            raise Unavailable(f"the database did not answer in {waited:.0f} s") from error
        raise
    finally:
        with _lock:
            _watches.discard(watch)
            os.close(watch.descriptor)


def _go_round() -> None:
    global _patrol
    while True:
        time.sleep(TICK)
        with _lock:
            if not _watches and time.monotonic() > _last_use + LINGER:
                _patrol = None
                return
            for watch in _watches:
                if watch.deadline < time.monotonic():
                    watch.deadline = math.inf
                    threading.Thread(target=watch.judge, daemon=True).start()


def _is_silent(conn: Connection) -> bool:
    """A refusal, such as for too many connections, is an answer too."""
    try:
        psycopg.connect(conn.info.dsn, password=conn.info.password or None).close()
    except psycopg.Error as error:
        return isinstance(error, psycopg.errors.ConnectionTimeout)
    return False
