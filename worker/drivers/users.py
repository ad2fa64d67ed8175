"""Which user a process runs as."""

import os
import pwd
from collections.abc import Sequence
from dataclasses import dataclass

from scheduler.model.errors import InvalidInput
from worker.drivers.base import TaskFailed


@dataclass(frozen=True)
class User:
    name: str
    uid: int
    gid: int

    def become(self) -> list[str]:
        """What to put before a command so that it runs as this user."""
        if self.uid == os.geteuid():
            return []
        ids = [f"--reuid={self.uid}", f"--regid={self.gid}"]
        return ["setpriv", *ids, "--init-groups", "--no-new-privs", "--"]


class Users:
    def __init__(self, default: str | None = None, others: Sequence[str] = ()) -> None:
        if os.geteuid() == 0:
            self._default = _find(default or "nobody")
        else:
            self._default = _own()
        self._allowed = [self._default, *map(_find, filter(None, [default, *others]))]
        if os.geteuid() != 0 and any(user.uid != os.geteuid() for user in self._allowed):
            raise InvalidInput("only a worker run by root can run tasks as another user")

    def choose(self, name: str | None) -> User:
        if name is None:
            return self._default
        for user in self._allowed:
            if name in (user.name, str(user.uid)):
                return user
        raise TaskFailed(f"this node does not allow the user {name}; see --allow-users")


def _find(name: str) -> User:
    try:
        entry = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    except KeyError:
        raise InvalidInput(f"there is no user {name} on this host") from None
    return User(entry.pw_name, entry.pw_uid, entry.pw_gid)


def _own() -> User:
    try:
        name = pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # as in a container started with a bare number
        name = str(os.geteuid())
    return User(name, os.geteuid(), os.getegid())
