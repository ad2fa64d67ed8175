"""The `berth` command inside the test's own process, which saves the start of an interpreter."""

import gc
import io
import json
import os
import sys
from dataclasses import dataclass
from unittest import mock

import pytest

from scheduler.cli.main import main


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def rows(self):
        return [line.split() for line in self.out.splitlines()]


class _Stream(io.TextIOWrapper):
    def __init__(self, terminal):
        super().__init__(io.BytesIO(), encoding="utf-8")
        self._terminal = terminal

    def isatty(self):
        return self._terminal

    def text(self):
        self.flush()
        return self.buffer.getvalue().decode()


def invoke(*args, url=None, terminal=False):
    """An exception that would be a traceback fails the test."""
    out, err = _Stream(terminal), _Stream(False)
    with (
        mock.patch.multiple(sys, argv=["berth", *map(str, args)], stdout=out, stderr=err),
        mock.patch.dict(os.environ, {"BERTH_DATABASE_URL": url} if url else {}),
        pytest.raises(SystemExit) as end,
    ):
        main()
    gc.enable()  # `plan` and `apply` turn it off
    return Result(end.value.code, out.text(), err.text())
