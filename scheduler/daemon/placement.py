"""The placement loop: which pool gets a round, and when.

The guards in the database give safety. The pool's turn only gives speed and a repeatable answer,
so a replica goes on without it once one transaction has kept it for `turn_wait`.
"""

import math
import time
from collections import Counter

import structlog

from scheduler.daemon.mirror import Mirror
from scheduler.daemon.quarantine import Quarantine
from scheduler.daemon.round import Round
from scheduler.daemon.settings import Settings, Tally
from scheduler.planner.backlog import State
from scheduler.store import pools, rounds
from scheduler.store.connection import Connection, Script, translated
from scheduler.store.rounds import Assigned, Writes

log = structlog.get_logger()

TURN_RETRY = 0.1  # whoever has the turn hears of new work too; this only covers its death
REVIEW_EVERY = 0.5
REVIEW_SLICE = 25  # shapes: a few milliseconds, which is all that a new task should wait
REVIEW_SHARE = 0.1  # of the time, at most
MOST_LOSSES = 20  # by one task with no rival about: then planner and guard must disagree


class Placer:
    """One pool's rounds."""

    def __init__(self, pool: str, settings: Settings, tally: Tally) -> None:
        self.pool, self.settings, self.tally = pool, settings, tally
        self.mirror = Mirror(pool)
        self.due = 0.0
        self.review_due = 0.0
        self.latest = -1  # the feed's mark at the last poll
        self._quarantine = Quarantine(settings.batch_size)
        self._width = 4
        self._blocked: tuple[str, float] | None = None  # by which transaction, and since when
        self._passing = "" if settings.turn_wait else "*"
        self._losses: Counter[int] = Counter()
        self._to_review: range = range(0)
        self._reword = False

    def next_review(self) -> float:
        mirror = self.mirror
        timed = mirror.snapshot.pool.hold_after is not None
        wanted = self._to_review or (mirror.backlog.keys and (mirror.reasons_stale or timed))
        return (
            self.review_due
            if wanted and not self._blocked and not mirror.snapshot.pool.paused
            else math.inf
        )

    def review_pending(self) -> bool:
        return self.next_review() < math.inf and bool(self._to_review or self.mirror.reasons_stale)

    def step(self, conn: Connection) -> None:
        began, self.due = time.monotonic(), math.inf
        if self._blocked and not self._may_go_on(conn):
            self.due = began + TURN_RETRY
            return
        work = Round(conn, self.mirror, self._quarantine.batch_size, self._quarantine.workloads())
        try:
            with translated():
                self._round(conn, work, began)
        except Exception as error:
            self.mirror, self.due, self._to_review = Mirror(self.pool), began, range(0)
            if self._quarantine.failed(error, work.suspects):
                conn.rollback()
                rounds.note_trouble(conn, work.suspects, f"set aside after an error: {error}")
            conn.rollback()

    def _may_go_on(self, conn: Connection) -> bool:
        holder, now = rounds.turn_holder(conn, self.pool), time.monotonic()
        if holder and self._blocked:
            if holder != self._blocked[0]:
                self._blocked = holder, now
            if now - self._blocked[1] < self.settings.turn_wait:
                return False
            log.warning("turn.timed_out", pool=self.pool, holder=holder)
            self.tally.turn_timeouts += 1
            self._passing = holder
        self._blocked = None
        self._catch_up(conn)
        return True

    def _catch_up(self, conn: Connection) -> None:
        """Read much without the turn, which others would be waiting for."""
        if feed := pools.read_feed(conn, self.pool, self.mirror.cursor):
            self.mirror.absorb(feed)

    def _round(self, conn: Connection, work: Round, began: float) -> None:
        mirror, quarantine = self.mirror, self._quarantine
        if mirror.cursor.seen is None:
            self._catch_up(conn)
        opened = rounds.open_round(
            conn,
            self.pool,
            quarantine.batch_size,
            mirror.cursor,
            self._passing,
            quarantine.workloads(),
        )
        if opened.holder is not None:
            self._blocked, self.due = (opened.holder, began), began + TURN_RETRY
        if opened.changes:
            mirror.absorb(opened.changes)
        if not opened.changes or opened.changes.pool.paused:
            self.review_due = began + REVIEW_EVERY
            Script(conn).commit()
            return
        work.take(opened.groups)
        work.take_parked(self._width)
        # Most releases make room for the first shape or two; look at more only while needed.
        self._width = min(1024, self._width * 2) if work.shapes_left else max(4, self._width // 2)
        work.plan()
        reviewing = not (work.groups or work.shapes_left) and self.next_review() <= began
        if reviewing:
            work.review(self._next_slice(), self._reword)
        result = rounds.commit(conn, mirror.snapshot, work.writes, self.settings.actor)
        took = time.monotonic() - began
        if result:
            mirror.committed(work.writes, result)
            self._account(conn, work.writes, result, took, opened.turn)
        if work.groups:
            quarantine.succeeded()
        if reviewing or (work.groups and not work.writes.placed):
            self.review_due = began + max(
                took / REVIEW_SHARE, 0 if self._to_review else REVIEW_EVERY
            )
        if (
            work.unfinished
            or mirror.cursor.dirty
            or any(one.run.shape.holder for one in work.writes.placed)
        ):
            self.due = began

    def _next_slice(self) -> range:
        mirror = self.mirror
        if not self._to_review:
            mirror.backlog = mirror.backlog.compacted()
            self._to_review = range(len(mirror.backlog.keys))
            self._reword, mirror.reasons_stale = mirror.reasons_stale, False
        part, self._to_review = self._to_review[:REVIEW_SLICE], self._to_review[REVIEW_SLICE:]
        return part

    def _account(
        self, conn: Connection, writes: Writes, result: Assigned, took: float, turn: bool
    ) -> None:
        tally, lost = self.tally, dict(zip(result.lost, result.causes, strict=True))
        placed = 0
        for one in writes.placed:
            won = sum(id not in lost for id in one.run.ids) if lost else len(one.at)
            tally.time_to_assignment.observe(max(0, one.run.group.waited) + took, won)
            placed += won
        tally.placements += placed
        tally.lost_claims.update(lost.values())
        tally.round_seconds.observe(took)
        counts = {
            "placed": placed,
            "lost": len(lost),
            "parked": sum(len(parking.ids) for parking in writes.parked.values()),
            "rejected": 0 if lost else len(writes.rejected),
            "evicted": 0 if lost else sum(len(room.victims) for room in writes.rooms),
        }
        if any(counts.values()):
            log.info("round", pool=self.pool, ms=round(took * 1000, 1), **counts)
        alone = turn and self.settings.turn_wait
        self._losses = Counter(
            {id: self._losses[id] + 1 for id in lost if alone and lost[id] != "node"}
        )
        if stuck := {id for id, times in self._losses.items() if times >= MOST_LOSSES}:
            # Those behind it on its node may have lost only because it is counted before them.
            first = next(one.run for one in writes.placed if not stuck.isdisjoint(one.run.ids))
            workloads, guard = {first.group.workload}, lost[min(stuck.intersection(first.ids))]
            cause = f"the database's {guard} guard refuses its plan"
            self._losses.clear()
            self._quarantine.add(workloads, cause)
            rounds.note_trouble(conn, workloads, f"set aside, as {cause}; run `berth check`")


class Placement:
    name = "placement"
    channel: str | None = "berth"

    def __init__(self, settings: Settings, tally: Tally) -> None:
        self._settings, self._tally = settings, tally
        self.reset()

    def reset(self) -> None:
        self._placers: dict[str, Placer] = {}
        self._poll_due = 0.0

    def run_once(self, conn: Connection, heard: set[str]) -> float:
        now = time.monotonic()
        for pool in heard:
            if placer := self._placers.get(pool):
                placer.due = min(placer.due, now)
            else:
                self._poll_due = 0
        # One step of what is most overdue, so that a busy pool keeps nothing else waiting.
        placer = min(self._placers.values(), key=self._due, default=None)
        if placer and self._due(placer) <= min(now, self._poll_due):
            placer.step(conn)
        elif self._poll_due <= now:
            self._poll(conn)
        return min([self._poll_due, *map(self._due, self._placers.values())]) - time.monotonic()

    def start_over(self) -> None:
        """Have every pool looked at now, reasons included."""
        self._poll_due = 0
        for placer in self._placers.values():
            placer.mirror.reasons_stale = True

    def settled(self) -> bool:
        """Whether nothing is left to do but wait. Until then, reviews are not paced."""
        for placer in self._placers.values():
            if placer.due == math.inf and placer.review_pending():
                placer.due = placer.review_due = 0
        return self._poll_due > 0 and all(p.due == math.inf for p in self._placers.values())

    @staticmethod
    def _due(placer: Placer) -> float:
        return min(placer.due, placer.next_review())

    def _poll(self, conn: Connection) -> None:
        survey, now = rounds.survey(conn), time.monotonic()
        self._poll_due = now + self._settings.poll
        self._placers = {
            pool: self._placers.get(pool) or Placer(pool, self._settings, self._tally)
            for pool in survey
        }
        for pool, (busy, latest) in survey.items():
            placer = self._placers[pool]
            placer.mirror.backlog.wake(State.LOCKED)
            if busy or latest != placer.latest:
                placer.due, placer.latest = min(placer.due, now), latest
