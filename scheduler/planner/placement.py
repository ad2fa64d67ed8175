"""The planner: pending tasks in queue order, each seeing the placements before it.

It changes nothing but the snapshot that it is given, and the same input gives the same plan.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from scheduler.model.shape import Shape, task_name
from scheduler.planner.filters import checks, passing, room
from scheduler.planner.holds import held
from scheduler.planner.making_room import Room, RoomMaker, may_preempt, may_starve
from scheduler.planner.ranking import Ranking
from scheduler.planner.records import Group, Hold, Residents
from scheduler.planner.snapshot import Ints, Snapshot

Place = tuple[int, int]  # in the queue: minus the priority, then the ID


class Run(NamedTuple):
    """Tasks of one group that are next to each other in the queue."""

    group: Group
    shape: Shape
    ids: list[int]
    numbers: list[int]

    def part(self, start: int, end: int | None = None) -> "Run":
        return Run(self.group, self.shape, self.ids[start:end], self.numbers[start:end])

    def names(self) -> list[str]:
        return [task_name(self.group.name, number) for number in self.numbers]


class Placed(NamedTuple):
    run: Run
    at: list[int]  # positions in the snapshot
    claims: list[list[str]]  # each task's ports, then devices; empty if the shape has neither


class Unplaced(NamedTuple):
    run: Run
    room: Room | None = None  # made for it by this plan


def effective_shape(group: Group) -> Shape:
    shape = group.shape
    if shape.max_per_node or shape.gang:
        shape = replace(shape, workload=group.workload)
    if hints := group.hints:
        shape = replace(
            shape, node=hints.node or shape.node, avoid=hints.avoid, replaces=hints.replaces
        )
    return shape


def queue(snapshot: Snapshot, groups: Sequence[Group], before: Place | None = None) -> list[Run]:
    """Put tasks in order. A gang is one group, and stands where its first member does."""
    holders = held(snapshot).by_task if snapshot.holds else {}
    entries = []
    for g, group in enumerate(groups):
        rank = -group.shape.priority
        ids = group.ids[:1] if group.shape.gang else group.ids
        entries += [(rank, id, (g, id if id in holders else 0), n) for n, id in enumerate(ids)]
    entries.sort()
    if before:
        entries = [entry for entry in entries if entry[:2] < before]
    runs = []
    for (g, holder), members in groupby(entries, itemgetter(2)):
        group, span = groups[g], list(members)
        shape = effective_shape(group)
        run = Run(
            group, replace(shape, holder=holder) if holder else shape, group.ids, group.numbers
        )
        runs.append(run if shape.gang else run.part(span[0][3], span[-1][3] + 1))
    return runs


def plan(
    snapshot: Snapshot, runs: Iterable[Run], residents: Residents
) -> Iterator[Placed | Unplaced]:
    """Decide lazily, so that a caller may stop early: any prefix of a plan is a plan."""
    maker = RoomMaker(snapshot, residents)
    hopeless: set[Shape] = set()  # placing only takes room, so these need no second look
    for run in runs:
        done = 0
        if run.shape not in hopeless and (placed := place(snapshot, run)):
            done = len(placed.at)
            if run.shape.holder:  # its room is in use now, or is not needed
                snapshot.holds = [h for h in snapshot.holds if h.task_id != run.shape.holder]
                hopeless.clear()
            yield placed
        while done < len(run.ids) and can_make_room(snapshot, run.shape, run.group.waited):
            part = run if run.shape.gang else run.part(done, done + 1)
            want = Hold(part.ids[0], part.names()[0], run.group.workload, run.shape, 0, "")
            if len(part.ids) < run.shape.gang or not (made := maker.make(want, run.group.waited)):
                break
            done += len(part.ids)
            yield Unplaced(part._replace(shape=replace(run.shape, holder=want.task_id)), made)
        if done < len(run.ids):
            hopeless.add(run.shape)
            yield Unplaced(run.part(done))


def can_make_room(snapshot: Snapshot, shape: Shape, waited: float) -> bool:
    return not shape.holder and bool(
        shape.replaces or may_preempt(snapshot, shape) or may_starve(snapshot, shape, waited)
    )


def place(snapshot: Snapshot, run: Run) -> Placed | None:
    """Place as many of the run as fit; of a gang, all or none."""
    shape, wanted = run.shape, len(run.ids)
    workload = run.group.workload if run.numbers[0] else 0
    names = run.names() if shape.ports or shape.request("gpu") else []
    chosen: list[int] = []
    claims: list[list[str]] = []
    while len(chosen) < wanted:
        found = checks(snapshot, shape)
        at = passing(snapshot, found).nonzero()[0]
        binds = bool(shape.volumes) and snapshot.unbound(shape)
        if shape.gang and not chosen:
            limit = room(found, at, shape.gang)
            if binds:
                at = at[limit == shape.gang]
            if wanted < shape.gang or limit.sum() < wanted:
                return None
        if not len(at):
            break
        preferred = _preferred(snapshot, shape, at)
        ranking = Ranking(snapshot, shape, workload)
        picks = ranking.choose(preferred, found, 1 if binds else wanted - len(chosen))
        snapshot.reserve(shape, workload, picks)
        for i in picks.tolist() if names else ():
            claims.append(_claim(snapshot, shape, i, names[len(claims)]))
        chosen += picks.tolist()
        if not binds and preferred is at:  # then nothing that is left can fit
            break
    return Placed(run.part(0, len(chosen)), chosen, claims) if chosen else None


def _preferred(snapshot: Snapshot, shape: Shape, at: Ints) -> Ints:
    if not shape.avoid:
        return at
    column, code = snapshot.codes("name", lambda node: node.name)
    others = at[~np.isin(column[at], [code.get(name, -1) for name in shape.avoid])]
    return others if len(others) else at


def _claim(snapshot: Snapshot, shape: Shape, i: int, task: str) -> list[str]:
    holds = held(snapshot).on(i, shape) if snapshot.holds else []
    return snapshot.claim(shape, i, task, [port for hold in holds for port in hold.shape.ports])
