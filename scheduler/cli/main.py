"""The `berth` command. A subcommand's module is imported only when that subcommand runs."""

from __future__ import annotations

import sys
from importlib import import_module

from scheduler import options
from scheduler.cli.grammar import build

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


def main() -> NoReturn:
    options.run(_dispatch)


def _dispatch() -> int:
    parser = build()
    if len(sys.argv) == 1:
        parser.print_help(sys.stderr)
        return 2
    args = parser.parse_args()
    module, function = args.handler
    return int(getattr(import_module(f"scheduler.cli.{module}"), function)(args) or 0)


if __name__ == "__main__":
    main()
