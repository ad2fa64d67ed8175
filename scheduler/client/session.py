"""A client's connection, and the transaction around each of its calls."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, wraps
from typing import Concatenate, ParamSpec, Self, TypeVar

import psycopg

from scheduler import options
from scheduler.model.errors import Contended, Refused, Unavailable
from scheduler.store import connection
from scheduler.store.connection import Connection
from scheduler.store.watchdog import watched

P = ParamSpec("P")
T = TypeVar("T")
S = TypeVar("S", bound="Session")
ATTEMPTS = 5
UNEASY_AFTER = 5.0  # seconds into a call; from then on the server must show that it is there


class Session:
    def __init__(self, database: str | Connection | None = None) -> None:
        """Without `database`: BERTH_DATABASE_URL, or else the embedded server."""
        if not isinstance(database, str | psycopg.Connection | None):
            raise TypeError(f"expected a URL or a psycopg.Connection, not {type(database)}")
        self._database = database
        self._joined = not isinstance(database, str | None)
        self._open: Connection | None = None
        self._lock = threading.RLock()
        self._depth = 0
        self._actor = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._open and not self._joined:
            self._open.close()
        self._open = None

    def migrate(self) -> None:
        """Bring the schema to this release's version."""
        from scheduler.store.migrate import upgrade

        upgrade(self._url)

    def setup_roles(self, prefix: str = "berth") -> list[str]:
        """Create the scheduler, submitter, viewer and worker roles, or renew their rights."""
        from scheduler.store import roles

        return self._run(lambda: roles.setup(self._conn, prefix), "write")

    def atomically(self, calls: Callable[[], T]) -> T:
        """Make several calls one transaction. They are made again if it loses a race."""
        return self._run(calls, "write")

    @cached_property
    def _url(self) -> str:
        if not isinstance(self._database, str | None):
            raise Refused("this needs a client made from a URL, not from a connection")
        return options.database_url(self._database)

    @property
    def _conn(self) -> Connection:
        if self._open is None or (self._open.closed and not (self._joined or self._depth)):
            given = self._database
            conn = (
                connection.connect(self._url, "berth-client")
                if isinstance(given, str | None)
                else given
            )
            try:
                with connection.transaction(conn, joined=self._joined):
                    connection.require_schema(conn)
            except BaseException:
                if not self._joined:
                    conn.close()
                raise
            self._open, self._actor = conn, f"user:{conn.info.user}"
        return self._open

    def _run(self, work: Callable[[], T], kind: connection.Kind) -> T:
        with self._lock, connection.translated():
            if self._depth:
                # Under a savepoint, as `atomically`'s caller may go on after a failure.
                return self._attempt(work, kind) if kind == "write" else work()
            for _ in range(ATTEMPTS - 1):
                try:
                    return self._attempt(work, kind)
                except Contended:  # rolled back, so nothing happens twice
                    time.sleep(random.uniform(0, 0.05))
            return self._attempt(work, kind)

    def _attempt(self, work: Callable[[], T], kind: connection.Kind) -> T:
        joined = self._joined or self._depth > 0
        with (
            self._minding(joined),
            connection.translated(),
            connection.transaction(self._conn, kind, joined=joined),
        ):
            self._depth += 1
            try:
                return work()
            finally:
                self._depth -= 1

    @contextmanager
    def _minding(self, joined: bool) -> Iterator[None]:
        """A server that has failed us is left, so that the next call looks for the primary."""
        if joined:
            yield
            return
        try:
            with watched(self._conn, UNEASY_AFTER, ask_server=True):
                yield
        except Unavailable as error:
            if not isinstance(error, Contended):
                self.close()
            raise

    def _require_no_transaction(self) -> None:
        """Replicas cannot see what is not committed, so waiting for them would be in vain."""
        given = self._database
        with self._lock:
            if self._depth or (
                isinstance(given, psycopg.Connection)
                and (not given.autocommit or connection.in_transaction(given))
            ):
                raise Refused(
                    "cannot wait inside a transaction; commit, and use a client made from a URL"
                )

    def _polling(self) -> Iterator[float]:
        """Yields the seconds waited so far: often at first, and never a large share of the time."""
        self._require_no_transaction()
        start = time.monotonic()
        while True:
            asked = time.monotonic()
            yield asked - start
            time.sleep(max(2 * (time.monotonic() - asked), min(0.2, 0.002 + (asked - start) / 10)))


def _within(
    kind: connection.Kind, method: Callable[Concatenate[S, P], T]
) -> Callable[Concatenate[S, P], T]:
    @wraps(method)
    def call(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._run(lambda: method(self, *args, **kwargs), kind)

    return call


def statement(method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """The method needs no transaction around its statements."""
    return _within("statement", method)


def reads(method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """The method sees one moment of the cluster, and writes nothing."""
    return _within("read", method)


def writes(method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """The method changes all or nothing, and is tried again if it loses a race."""
    return _within("write", method)
