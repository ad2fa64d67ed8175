"""A database with a login that has only a viewer's rights."""

import secrets
from contextlib import contextmanager

from scheduler import Client
from scheduler.store.roles import ROLES
from tests.support.server import database, execute, with_parameters


@contextmanager
def viewed_database(server_url):
    """Yields the URLs of the owner and of the viewer."""
    prefix, password = f"berth_test_{secrets.token_hex(4)}", secrets.token_hex(8)
    try:
        with database(server_url) as url:
            with Client(url) as client:
                client.migrate()
                client.setup_roles(prefix)
            execute(url, f"ALTER ROLE {prefix}_viewer LOGIN PASSWORD '{password}'")
            yield url, with_parameters(url, user=f"{prefix}_viewer", password=password)
    finally:
        execute(server_url, "DROP ROLE IF EXISTS " + ", ".join(f"{prefix}_{r.name}" for r in ROLES))
