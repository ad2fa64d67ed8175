"""The narrow interface of workers: one call, and the tokens that admit to it."""

import hashlib
import secrets

import msgspec

from scheduler.model.agent import Answer, Beat
from scheduler.store.connection import Connection, encode, rows, value

_ANSWER = msgspec.json.Decoder(Answer)


def sync(conn: Connection, beat: Beat, token: str | None = None) -> Answer:
    query = "SELECT berth.sync(%s::jsonb, %s)::text"
    return _ANSWER.decode(value(conn, query, encode(beat), token))


def issue_token(conn: Connection, node: str) -> str:
    """Replace the node's token. With 256 random bits, a plain hash is enough."""
    token = "berth_" + secrets.token_urlsafe(32)
    rows(
        conn,
        """INSERT INTO berth.agent (node, token_hash) VALUES (%(node)s, %(hash)s)
           ON CONFLICT (node) DO UPDATE SET token_hash = %(hash)s""",
        node=node,
        hash=hashlib.sha256(token.encode()).digest(),
    )
    return token
