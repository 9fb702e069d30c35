"""Locks that name their owner, and that the system releases if the owner exits."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from opslib.errors import UsageError
from opslib.runs.files import write_atomically

# Not TMPDIR, which differs between users, and between cron and a shell.
_LOCK_DIRECTORY = Path("/tmp/opslib-locks")


@contextmanager
def acquire_lock(resource: str, *, run: Path) -> Iterator[None]:
    """Lock `resource`, such as "the mirror URL", against every other run on this machine."""
    with suppress(FileExistsError):
        _LOCK_DIRECTORY.mkdir()
        _LOCK_DIRECTORY.chmod(0o777)
    name = hashlib.sha256(resource.encode(errors="replace")).hexdigest()[:32]
    owner_file = _LOCK_DIRECTORY / f"{name}.holder"
    lock = FileLock(_LOCK_DIRECTORY / f"{name}.lock", mode=0o666, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        owner = "another run"
        with suppress(OSError):
            owner = owner_file.read_text(encoding="utf-8")
        raise UsageError(f"{owner} is using {resource}. Wait for it to end, or stop it.") from None
    try:
        write_atomically(owner_file, f"Run {run} (process {os.getpid()})")
        yield
    finally:
        owner_file.unlink(missing_ok=True)
        lock.release()


def acquire_state_lock(path: Path, *, run: Path) -> AbstractContextManager[None]:
    return acquire_lock(f"the state file {path.resolve()}", run=run)
