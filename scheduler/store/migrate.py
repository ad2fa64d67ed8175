"""Migrations. Revisions own the tables; functions, triggers and views are the files in `sql/`.

Those files are installed whenever an upgrade reaches this release's version, so each is written
once rather than restated by revisions. A change to them needs a new revision, even an empty one.
"""

from pathlib import Path
from typing import Any

import psycopg
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from psycopg import sql

from scheduler.model.errors import SchemaMismatch
from scheduler.model.lifecycle import ENDED, MOVES
from scheduler.store import roles
from scheduler.store.connection import SCHEMA_VERSION, Connection, connect, translated, value
from scheduler.store.tables import metadata

_HERE = Path(__file__).parent
_SETTINGS = """SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
    SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
    SET enable_hashjoin = off SET jit = off"""


def configuration(url: str) -> Config:
    packaged = _HERE / "migrations"  # in a wheel; a checkout has them at its top
    location = packaged if packaged.exists() else _HERE.parents[1] / "migrations"
    config = Config(attributes={"url": url})
    config.set_main_option("script_location", str(location).replace("%", "%%"))
    return config


def upgrade(url: str) -> None:
    with translated():
        try:
            command.upgrade(configuration(url), "head")
        except sa.exc.DBAPIError as error:
            raise error.orig or error from None


def routines() -> str:
    text = "\n".join(path.read_text() for path in sorted((_HERE / "sql").glob("*.sql")))
    moves = sorted(" ".join(move) for move in MOVES)
    return (
        text.replace("{settings} ", _SETTINGS + " ")
        .replace("{moves}", sql.quote(moves))
        .replace("{ended}", sql.quote(sorted(map(str, ENDED))))
    )


def run_in(context: Any, url: str) -> None:
    """Run Alembic's command in one transaction, one process at a time."""
    conn = connect(url, "berth-migrate", writable=True)
    conn.autocommit = False
    engine = sa.create_engine("postgresql+psycopg://", creator=lambda: conn, poolclass=sa.NullPool)
    with engine.begin() as connection:
        conn.execute("SELECT pg_advisory_xact_lock(hashtext('berth migrate'))")
        conn.execute("SET LOCAL search_path = pg_catalog")  # or a role named berth hides the schema
        if value(conn, "SELECT to_regnamespace('berth')") is None:  # it may be all that we own
            conn.execute("CREATE SCHEMA berth")
        connection.dialect.default_schema_name = "pg_catalog"
        context.configure(
            connection=connection,
            target_metadata=metadata,
            version_table_schema="berth",
            include_schemas=True,
            include_name=lambda name, kind, _: kind != "schema" or name == "berth",
        )
        before = context.get_context().get_current_revision()
        if before and before > SCHEMA_VERSION:
            raise SchemaMismatch(
                f"the database's schema is at version {before}, which this release does not know"
            )
        context.run_migrations()
        if before != context.get_context().get_current_revision() == SCHEMA_VERSION:
            install_routines(conn)


def install_routines(conn: Connection) -> None:
    psycopg.ClientCursor(conn).execute(routines().encode())
    roles.renew(conn)
