"""What `berth` and `berth-worker` share as commands: settings, the database's URL, and exit."""

from __future__ import annotations

import argparse
import os
import re
import sys

from scheduler.model.errors import BerthError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn


class Parser(argparse.ArgumentParser):
    def setting(self, flag: str, **options: Any) -> None:
        """Add an option whose default is the matching `BERTH_*` variable, if that is set."""
        variable = "BERTH_" + flag.lstrip("-").upper().replace("-", "_")
        default = options.get("default")
        note = f"default {default}; " if isinstance(default, str | int | float) else ""
        options["help"] = f"{options.get('help', '')} [{note}{variable}]"
        if read := options.get("type"):
            options["type"] = explained(read)
        if value := os.environ.get(variable):
            options["default"], options["required"] = value, False
            if options.get("action") == "store_true":
                options["default"] = value.lower() in ("1", "true", "yes", "on")
            elif options.get("action") == "append":
                try:
                    options["default"] = list(map(options.get("type", str), value.split(",")))
                except argparse.ArgumentTypeError as error:
                    self.error(f"{variable}: {error}")
        self.add_argument(flag, **options)


def explained(read: Callable[[str], Any]) -> Callable[[str], Any]:
    """Keep a ValueError's cause, which argparse would replace with "invalid value"."""

    def convert(text: str) -> Any:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return convert


def database_url(value: str | None) -> str:
    """The given URL, else BERTH_DATABASE_URL, else that of the embedded server, started."""
    if value and any(value in argument for argument in sys.argv):
        _hide_from_process_list(value)
    if url := value or os.environ.get("BERTH_DATABASE_URL"):
        return url
    from scheduler.store.embedded import Embedded, default_home

    server = Embedded(default_home())
    if server.start():
        from scheduler.store.migrate import upgrade

        upgrade(server.url)
        print("berth: started the embedded PostgreSQL; `berth db stop` stops it", file=sys.stderr)
    return server.url


def _hide_from_process_list(url: str) -> None:
    if re.search(r"password|:[^/]*@|//[^/]*:.*@", url):
        from setproctitle import setproctitle

        os.environ["SPT_NOENV"] = "1"
        setproctitle(" ".join(argument.replace(url, "...") for argument in sys.orig_argv))


def printable(text: str) -> str:
    """Text that cannot drive a terminal or reorder a line: control characters are spelt out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def run(command: Callable[[], int]) -> NoReturn:
    """Exit with the command's code. What a user can cause is one line, never a traceback."""
    try:
        code = command()
        sys.stdout.flush()
    except BerthError as error:
        for line in str(error).split("\n"):
            print(f"error: {printable(line)}", file=sys.stderr)
        code = error.exit_code
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        code = 130
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the last flush fails
        code = 141 if isinstance(error, BrokenPipeError) else 1
        if code == 1:
            print(f"error: {printable(str(error))}", file=sys.stderr)
    sys.exit(code)
