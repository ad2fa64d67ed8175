"""The reports that bring the database's view of a task up to the node's.

They are worked out afresh from the last order and the record, never queued. So a lost reply, a
restart and a database that went back in time all mend themselves.
"""

import functools
from collections import deque
from itertools import pairwise

from scheduler.model.agent import Order, Report
from scheduler.model.lifecycle import MOVES, START_UP, TAKEN_UP, Owner, Status
from worker.state import Record

S = Status
NO_RECORD = "its worker has no record of it; the state directory was lost or replaced"


def catch_up(order: Order, record: Record) -> list[Report]:
    if record.status is S.ASSIGNED:
        # Whatever is desired: a task that was lost before its claim can end in no other way.
        return [Report(order.key, S.ASSIGNED, S.CREATING)] if order.status is S.ASSIGNED else []
    if record.status is order.status:
        stale = order.status is S.RUNNING and record.ready != order.ready
        return [Report(order.key, S.RUNNING, S.RUNNING, record.ready)] if stale else []
    if (order.status, record.status) == (S.RUNNING, S.STARTING):
        return []  # it is about to be running again
    if order.status in START_UP and record.exit_code is not None:  # the history shows that it ran
        route = _route(order.status, S.RUNNING) + _route(S.RUNNING, record.status)[1:]
    else:
        route = _route(order.status, record.status)
    reports = [Report(order.key, old, new) for old, new in pairwise(route)]
    if reports:
        outcome = (record.ready, record.exit_code, record.reason, record.requeue)
        reports[-1] = Report(order.key, route[-2], route[-1], *outcome)
    return reports


def without_record(order: Order) -> list[Report]:
    """Such a task may have run already, so it is never run."""
    if order.status in TAKEN_UP:
        return [Report(order.key, order.status, S.FAILED, reason=order.damage or NO_RECORD)]
    if order.damage and order.status is S.ASSIGNED:  # only a claimed task can fail
        return [Report(order.key, S.ASSIGNED, S.CREATING)]
    return []


@functools.cache
def _route(start: Status, goal: Status) -> tuple[Status, ...]:
    """The fewest moves of a worker from one to the other, both included; empty if none lead."""
    routes: deque[tuple[Status, ...]] = deque([(start,)])
    while routes:
        route = routes.popleft()
        if route[-1] is goal:
            return route
        routes.extend(
            (*route, new)
            for new in Status
            if (Owner.WORKER, route[-1], new) in MOVES and new not in route
        )
    return ()
