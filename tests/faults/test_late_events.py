"""An event's ID is taken when it is written, but it can be seen only once it commits."""

import json

import psycopg

from scheduler import Client
from tests.support.builders import workload
from tests.support.waiting import until


def test_following_misses_no_event_that_commits_late(url, client, spawn):
    def submit(to, name):
        to.apply({"tasks": [workload(name)]})

    def shown(last):
        def events():
            lines = follower.log.read_text().rpartition("\n")[0].splitlines()
            return {event["event_id"]: event for event in map(json.loads, lines)}, len(lines)

        until(lambda: f'"{last}"' in follower.log.read_text().rpartition("\n")[0])
        found, lines = events()
        assert len(found) == lines, "an event was shown twice"
        return {event["detail"]["workload"]: id for id, event in found.items()}

    with (
        psycopg.connect(url) as early,
        psycopg.connect(url) as late,
        psycopg.connect(url) as undone,
    ):
        submit(Client(early), "older-than-the-follower")
        submit(client, "first")
        follower = spawn("berth", "events", "--follow", "--json")
        assert list(shown("first")) == ["first"]
        submit(Client(late), "late")
        submit(Client(undone), "undone")
        submit(client, "prompt")
        assert list(shown("prompt")) == ["first", "prompt"]
        undone.rollback()
        late.commit()
        shown("late")
        early.commit()
        shown("older-than-the-follower")
    submit(client, "last")
    ids = shown("last")
    assert list(ids) == ["first", "prompt", "late", "older-than-the-follower", "last"]
    assert sorted(ids, key=ids.get) == [
        "older-than-the-follower",
        "first",
        "late",
        "prompt",
        "last",
    ]
