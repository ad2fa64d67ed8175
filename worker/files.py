"""Files that survive a power cut, and locks that tell whether a process lives."""

import fcntl
import os
from pathlib import Path


def write_durably(path: Path, content: bytes) -> None:
    """After any failure, a full disk included, `path` has either its old content or the new."""
    draft = path.with_name(path.name + ".new")
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file)
    draft.replace(path)
    sync_directory(path.parent)


def sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_directory(path: Path, mode: int) -> Path:
    """Give `path` exactly this mode, whatever the umask and whether or not it existed."""
    path.mkdir(mode, parents=True, exist_ok=True)
    path.chmod(mode)
    return path


def is_locked(path: Path, *, wait: bool = False) -> bool:
    """Whether a process holds the exclusive lock on `path`. With `wait`, blocks until none does."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False
