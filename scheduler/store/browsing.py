"""Long lists, filtered and a page at a time."""

from typing import TypeVar

from scheduler.model.quantities import BASIC
from scheduler.model.results import Listing, Load, Node, Service, Task
from scheduler.store import overview
from scheduler.store.connection import Connection, fetch, value

T = TypeVar("T")
_PAGE = "LIMIT %(limit)s OFFSET %(offset)s"


def _where(column: str, search: str | None, **tests: object) -> str:
    where = overview.matching(**tests)
    return f"{where} AND strpos(lower({column}), lower(%(search)s)) > 0" if search else where


def _page(
    conn: Connection, kind: type[T], view: str, key: str, where: str, order: str, **given: object
) -> Listing[T]:
    # The keys come first, so that the rows before the page cost none of the view's other columns.
    keys = f"SELECT {key} FROM {view} WHERE {where} ORDER BY {order} {_PAGE}"
    query = f"SELECT * FROM {view} WHERE {key} = ANY (ARRAY({keys})) ORDER BY {order}"
    total = value(conn, f"SELECT count(*) FROM {view} WHERE {where}", **given)
    return Listing(fetch(conn, kind, query, **given) if total else [], total)


def _share(resource: str | None) -> str:
    """Reserved over ceiling in `berth.nodes`. A counted resource is the parameter `resource`."""
    if resource in BASIC:
        return f"{resource}_reserved::float / nullif({resource}_ceiling, 0)"
    counted = """coalesce((resources_reserved -> {0})::float, 0)
                 / nullif((resources_ceiling -> {0})::float, 0)"""
    if resource:
        return counted.format("%(resource)s::text")
    others = f"SELECT max({counted.format('key')}) FROM jsonb_object_keys(resources_reserved) key"
    return f"greatest({', '.join(map(_share, BASIC))}, ({others}))"


def tasks(
    conn: Connection, search: str | None, limit: int, offset: int, **tests: object
) -> Listing[Task]:
    where = _where("task", search, **tests)
    if tests.get("workload"):
        where += f" AND {overview.OF_WORKLOAD}"
    given = tests | {"search": search, "limit": limit, "offset": offset}
    return _page(conn, Task, "berth.tasks", "task_id", where, "task_id DESC", **given)


def nodes(
    conn: Connection, search: str | None, order: str, limit: int, offset: int, **tests: object
) -> Listing[Node]:
    label, labelled, wanted = (search or "").partition("=")
    where = _where("node", None if labelled else search, **tests)
    if labelled:
        where += " AND labels ->> %(label)s::text = %(wanted)s"
    first = {"name": "", "tasks": "tasks DESC,"}.get(order, f"{_share(order)} DESC NULLS LAST,")
    given = tests | {"search": search, "label": label, "wanted": wanted, "resource": order}
    given |= {"limit": limit, "offset": offset}
    return _page(conn, Node, "berth.nodes", "node", where, f"{first} node", **given)


def services(
    conn: Connection, search: str | None, limit: int, offset: int, **tests: object
) -> Listing[Service]:
    where = _where("service", search, **tests)
    order = "rollout = 'complete', ready >= replicas, service"
    given = tests | {"search": search, "limit": limit, "offset": offset}
    return _page(conn, Service, "berth.services", "service", where, order, **given)


def loads(conn: Connection, resource: str | None, limit: int | None) -> list[Load]:
    query = f"""
        SELECT n.* FROM berth.pool p, LATERAL (
            SELECT node, pool, status, tasks, {_share(resource)} AS share FROM berth.nodes
            WHERE pool = p.name ORDER BY node LIMIT %(limit)s) n
        ORDER BY pool, node"""
    return fetch(conn, Load, query, resource=resource, limit=limit)
