"""Reconciliation of a service: the next step from the tasks it has to the tasks it should have.

Updates, drains, lost nodes and rebalancing are one mechanism. A task is *outdated*; its slot
gets a successor; and it ends when the successor is ready, or sooner if the planner reports that
it is all that keeps the successor from a node.
"""

from collections.abc import Mapping, Sequence
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from scheduler.model.lifecycle import Status
from scheduler.model.quantities import format_duration
from scheduler.model.shape import Hints, Shape, task_name
from scheduler.planner.filters import suitable
from scheduler.planner.members import (
    STEADY_AFTER,
    Decision,
    Member,
    NewTasks,
    Rollout,
    avoided,
    slots,
)
from scheduler.planner.snapshot import Snapshot

UNDER_WAY = ("updating", "rolling-back")


class Policy(Struct, frozen=True):
    parallelism: int
    max_unavailable: int
    deadline: float
    on_failure: str


class Service(Struct, tag="service"):
    id: int
    name: str
    pool: str
    shape: Shape
    replicas: int | None  # None: one on every node
    policy: Policy
    revision: int
    previous: int | None = None
    rollout: str = "complete"  # or updating, rolling-back, rolled-back, halted
    rollout_age: float = 0.0
    rollout_reason: str | None = None


def hosts(snapshot: Snapshot, shape: Shape) -> dict[str, str]:
    """The status of each node that an every-node service is meant for."""
    return {
        snapshot.nodes[i].name: snapshot.nodes[i].status
        for i in suitable(snapshot, shape).nonzero()[0]
    }


def reconcile_service(
    service: Service, members: Sequence[Member], nodes: Mapping[str, str]
) -> Decision:
    """`nodes` matters only to an every-node service: see `hosts`."""
    if service.rollout in UNDER_WAY and (cause := _failure(service, members)):
        # Nothing else now: the other revision may be meant for other nodes.
        return Decision(rollout=_give_up(service, cause), again=0)
    return _Step(service, members, nodes).decide()


def _stalled_for(service: Service, members: Sequence[Member]) -> float:
    """A new task is made when the one before it succeeded, so its age measures progress."""
    ages = (m.age for m in members if m.revision == service.revision and not m.attempt)
    return min(service.rollout_age, min(ages, default=service.rollout_age))


def _failure(service: Service, members: Sequence[Member]) -> str | None:
    if service.rollout == "updating":
        for m in members:
            if m.revision == service.revision and m.died and m.age <= service.rollout_age:
                return f"{task_name(service.name, m.number)} {m.status}: {m.reason or 'it exited'}"
    if _stalled_for(service, members) >= service.policy.deadline:
        step = _Step(service, members, {})
        if not step.finished():
            return f"no progress within the deadline of {format_duration(service.policy.deadline)}"
    return None


def _give_up(service: Service, cause: str) -> Rollout:
    cause = f"revision {service.revision} failed: {cause}"
    if (
        service.rollout == "updating"
        and service.policy.on_failure == "rollback"
        and service.previous
    ):
        return Rollout("rolling-back", service.previous, None, cause)
    if service.rollout == "rolling-back" and service.rollout_reason:
        cause = f"{service.rollout_reason}; then {cause}"
    return Rollout("halted", service.revision, service.previous, cause)


class _Step:
    def __init__(
        self, service: Service, members: Sequence[Member], nodes: Mapping[str, str]
    ) -> None:
        self.service, self.members, self.nodes = service, members, nodes
        self.slots = slots(members)
        self.decision = Decision()
        self.avoid = avoided(members)
        self.halted = service.rollout == "halted"
        # While halted, what is left alone stays as it is, and gaps are filled as before.
        self.target = (self.halted and service.previous) or service.revision

    def decide(self) -> Decision:
        wanted = self._wanted()
        for number in self.slots.keys() - wanted.keys():
            for member in self._live(number):
                self._end(member, "the service no longer has this replica")
        for number in wanted:
            self._settle(number)
        spare = self.service.policy.max_unavailable - sum(map(self._unavailable, wanted))
        for number in wanted:
            spare -= self._stop_first(number, spare)
        steps = self.service.policy.parallelism - sum(map(self._in_flight, wanted))
        for number, pin in wanted.items():
            steps -= self._succeed(number, pin, steps)
        if self.service.rollout in UNDER_WAY:
            self._follow_rollout()
        return self.decision

    def finished(self) -> bool:
        stale = any(m.revision != self.target and self._lingers(m) for m in self.members)
        return not (stale or self.decision.create or any(map(self._in_flight, self.slots)))

    def _wanted(self) -> dict[int, str | None]:
        """Each slot that should have a task, and the node that it is for, if any."""
        if self.service.replicas is not None:
            return dict.fromkeys(range(1, self.service.replicas + 1))
        slot_of: dict[str, int] = {}
        for number in sorted(self.slots, key=lambda number: not self._live(number)):
            live = self._live(number)
            member = (live or self.slots[number])[-1]
            node = member.hints.node or member.node or ""
            if self.nodes.get(node) in (("ready", "cordoned", "offline") if live else ("ready",)):
                slot_of.setdefault(node, number)
        busy = {*slot_of.values(), *filter(self._live, self.slots)}
        unused = (number for number in count(1) if number not in busy)
        for node in sorted(self.nodes.keys() - slot_of.keys()):
            if self.nodes[node] == "ready":
                slot_of[node] = next(unused)
        return dict(sorted((number, node) for node, number in slot_of.items()))

    def _live(self, number: int) -> list[Member]:
        ending = self.decision.terminate
        return [m for m in self.slots.get(number, ()) if m.live and m.id not in ending]

    def _end(self, member: Member, reason: str) -> None:
        self.decision.terminate[member.id] = reason

    @staticmethod
    def _lingers(member: Member) -> bool:
        """It has a process that will be heard of; a lost one may never be."""
        return not member.ended and member.status != Status.LOST

    def _outdated(self, member: Member) -> str | None:
        if member.revision != self.target and not self.halted:
            return f"replaced by revision {self.target}"
        if self.service.replicas is None or member.rooted:
            return None  # it could only be replaced where it is
        if member.status == Status.LOST:
            return f"replaced, as node {member.node} is lost"
        if member.draining:
            return f"replaced, as node {member.node} is draining"
        return member.move_to and f"moved to node {member.move_to}"

    def _settle(self, number: int) -> None:
        """End whichever of a slot's tasks is no longer needed."""
        live = self._live(number)
        for member in live:
            if member.node is None and member.revision != self.target:
                self._end(member, f"cancelled, as revision {member.revision} is no longer wanted")
            elif member.node is None and member.hints.node and self.service.replicas is not None:
                self._watch_move(member, live[0])
        if len(live := self._live(number)) < 2:
            return
        *older, new = live
        unwanted = self._outdated(new) or (new.revision != self.target and "the rollout halted")
        if unwanted and not (new.ready and all(map(self._outdated, older))):
            self._end(new, unwanted)
        elif new.node is None and not all(map(self._outdated, older)):
            self._end(new, "cancelled, as its predecessor can stay")
        elif new.node is not None:
            for member in older:
                if new.ready or not member.ready:
                    self._end(member, self._outdated(member) or "replaced")

    def _watch_move(self, successor: Member, predecessor: Member) -> None:
        """A task bound for one node must not wait for it for ever, or with its slot empty."""
        left = self.service.policy.deadline - successor.age
        if (
            left > 0
            and predecessor.move_to
            and predecessor.status != Status.LOST
            and not predecessor.draining
        ):
            self.decision.look_again(left)
        else:
            self._end(successor, f"cancelled: the move to node {successor.hints.node} is given up")
            self.decision.stay.append(predecessor.id)

    def _expected(self, member: Member) -> bool:
        """False for a task that never had room: the service is not waiting for that one."""
        return member.node is not None or bool(member.hints.replaces)

    def _unavailable(self, number: int) -> bool:
        live = self._live(number)
        return not any(m.ready for m in live) and (not live or any(map(self._expected, live)))

    def _stop_first(self, number: int, spare: int) -> bool:
        """Returns whether this made a replica unavailable."""
        live = self._live(number)
        if len(live) < 2 or not live[-1].room_held or (live[0].ready and spare <= 0):
            return False
        self._end(live[0], f"{self._outdated(live[0]) or 'replaced'}, which needs its room")
        return live[0].ready

    def _in_flight(self, number: int) -> bool:
        """Whether a replacement in this slot has begun and is not over."""
        slot, live = self.slots.get(number, []), self._live(number)
        if sum(map(self._lingers, slot)) > 1 or (not live and any(map(self._lingers, slot))):
            return True
        if self.service.rollout not in UNDER_WAY or len(live) != 1:
            return False
        (only,) = live
        starting = not only.ready and only.status not in (Status.LOST, Status.STOPPED)
        return starting and only.revision == self.target and self._expected(only)

    def _succeed(self, number: int, pin: str | None, steps: int) -> bool:
        """Give the slot a new task if it needs one. Returns whether that is a step of a rollout."""
        slot, live = self.slots.get(number, []), self._live(number)
        if len(live) > 1 or (
            live and (not self._outdated(live[0]) or live[0].id in self.decision.stay)
        ):
            return False
        if live and live[0].ready and (steps <= 0 or self._in_flight(number)):
            return False
        attempt = 0
        if slot and (last := slot[-1]).died and last.revision == self.target:
            attempt = 1 if last.ran_for >= STEADY_AFTER else last.attempt + 1
            if not self.decision.due(last, attempt):
                return bool(live)
        before = live or [m for m in slot if self._lingers(m) and m.node and not m.requeue]
        replaces = before[-1].id if before and before[-1].status != Status.LOST else 0
        if live and live[0].status != Status.LOST and not live[0].draining:
            pin = pin or live[0].move_to
        hints = Hints(pin, self.avoid, replaces)
        generation = slot[-1].generation + 1 if slot else 0
        new = NewTasks(
            self.service.id,
            self.target,
            number,
            number,
            generation,
            attempt,
            None if hints == Hints() else hints,
        )
        created = self.decision.create
        if created and created[-1] == replace(new, first=created[-1].first, last=number - 1):
            new = replace(created.pop(), last=number)
        created.append(new)
        return bool(live)

    def _follow_rollout(self) -> None:
        service = self.service
        if self.finished() and self.decision.again is None:
            state = "complete" if service.rollout == "updating" else "rolled-back"
            self.decision.rollout = Rollout(
                state, service.revision, service.previous, service.rollout_reason
            )
        else:
            left = service.policy.deadline - _stalled_for(service, self.members)
            # What was just decided shows only in the next snapshot, and may be all that is left.
            self.decision.look_again(0 if self.decision.create else max(left, 0.1))
