"""Alembic's entry point, for `alembic upgrade head` and `berth migrate` alike."""

from alembic import context

from scheduler import options
from scheduler.store import migrate

url = context.config.attributes.get("url") or context.config.get_main_option("sqlalchemy.url")
migrate.run_in(context, options.database_url(url))
