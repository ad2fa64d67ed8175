"""Reconciliation of one-off tasks: retries, requeueing, and gangs that stand or fall together.

A one-off task runs again only if it asked to (`retries`, `preemptible`) or never really ran.
"""

from collections.abc import Sequence

from msgspec import Struct

from scheduler.model.lifecycle import Desired, Status
from scheduler.model.shape import Hints, task_name
from scheduler.planner.members import Decision, Member, NewTasks, avoided, slots


class Job(Struct, tag="job"):
    id: int
    name: str
    retries: int
    gang: int


def reconcile_job(job: Job, members: Sequence[Member]) -> Decision:
    """`members` need hold only the slots that changed, unless the job is a gang."""
    decision = Decision()
    newest = [slot[-1] for slot in slots(members).values()]
    hints = Hints(avoid=nodes) if (nodes := avoided(members)) else None
    for unit in [newest] if job.gang else [[member] for member in newest]:
        fallen = [m for m in unit if not m.live and m.status != Status.SUCCEEDED]
        if not fallen:
            continue
        cause = next((m for m in fallen if m.died or m.requeue), fallen[0])
        how = cause.status if cause.ended else "is ending"
        for member in unit:
            if member.live:
                decision.terminate[member.id] = (
                    f"gang member {task_name(job.name, cause.number)} {how}"
                )
        if not all(member.ended for member in unit):
            continue
        attempt = cause.attempt + (not cause.requeue)
        retry = cause.status == Status.FAILED and cause.desired == Desired.RUNNING
        if cause.requeue or (retry and attempt <= job.retries and decision.due(cause, attempt)):
            first, last = (1, job.gang) if job.gang else (cause.number, cause.number)
            generation = max(member.generation for member in unit) + 1
            decision.create.append(NewTasks(job.id, 1, first, last, generation, attempt, hints))
    return decision
