"""How a subcommand is declared, and tied to the function that carries it out."""

from __future__ import annotations

import argparse

from scheduler.options import Parser


class Commands:
    """Subcommands whose handler is the function of their name in a module of this package."""

    def __init__(self, parser: argparse.ArgumentParser, module: str = "") -> None:
        self._module = module
        self._choices = parser.add_subparsers(
            title="commands", metavar="COMMAND", required=True, parser_class=Parser
        )

    def add(
        self,
        name: str,
        text: str,
        *examples: str,
        module: str = "",
        takes: str = "",
        json: bool = True,
        database: bool = True,
    ) -> Parser:
        parser = self._parser(name, text, examples)
        noun = self._module or module
        parser.set_defaults(handler=(noun, f"{noun}_{name}" if self._module else name))
        if takes:
            parser.add_argument("name", metavar=takes)
        add_shared(parser, argparse.SUPPRESS, json=json, database=database)
        return parser

    def group(self, name: str, text: str) -> Commands:
        return Commands(self._parser(name, text, ()), name)

    def _parser(self, name: str, text: str, examples: tuple[str, ...]) -> Parser:
        epilog = (
            "examples:" + "".join(f"\n  berth {line}" for line in examples) if examples else None
        )
        formatter = argparse.RawDescriptionHelpFormatter
        return self._choices.add_parser(
            name, help=text, description=text, epilog=epilog, formatter_class=formatter
        )


def add_shared(
    parser: Parser, default: object, *, json: bool = True, database: bool = True
) -> None:
    """These may come before the command or after it."""
    if database:
        text = "any libpq string [BERTH_DATABASE_URL]"
        parser.add_argument("--database-url", metavar="URL", default=default, help=text)
    if json:
        parser.add_argument("--json", action="store_true", default=default, help="print JSON")
