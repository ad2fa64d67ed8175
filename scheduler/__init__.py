"""Berth: a cluster scheduler whose only server is PostgreSQL."""

TYPE_CHECKING = False  # importing `typing` would cost `berth --help` a fifth of its time
if TYPE_CHECKING:
    from scheduler.client import Client

__all__ = ["Client"]


def __getattr__(name: str) -> object:
    if name == "Client":
        from scheduler.client import Client

        return Client
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
