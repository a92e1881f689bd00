"""Changes that happen whole or not at all."""

import contextlib
import fcntl
import functools
import os
import re
import shutil
import stat
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import safetensors

_STAGE = ".narrowbit-partial-"
_WEIGHTS = ".safetensors"


def run_to_the_end(steps: Iterable[Callable[[], object]]) -> None:
    """Runs every step, and raises a Ctrl-C only afterwards. A step that it cut short runs again."""
    pending, interrupt = deque(steps), None
    while pending:
        try:
            while pending:
                pending[0]()
                pending.popleft()
        except KeyboardInterrupt as error:
            interrupt = error
    if interrupt is not None:
        raise interrupt


@contextlib.contextmanager
def _sole_writer(folder: Path) -> Iterator[None]:
    """Waits for other saves into the folder, and removes what killed ones left."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # On a file system without locks, a stage may be that of a running save, and stays.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            for abandoned in folder.glob(_STAGE + "*"):
                shutil.rmtree(abandoned)
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that was forked meanwhile shares the lock
        os.close(descriptor)


@contextlib.contextmanager
def _as_os_error(folder: Path) -> Iterator[None]:
    """safetensors has an exception of its own for a full disk, and a failed write names no path."""
    try:
        yield
    except safetensors.SafetensorError as error:
        if (found := re.search(r"os error (\d+)", str(error))) is None:
            raise
        raise OSError(int(found[1]), os.strerror(int(found[1])), str(folder)) from None
    except OSError as error:
        if error.errno is None or (error.filename and _STAGE not in str(error.filename)):
            raise
        raise OSError(error.errno, error.strerror, str(folder)) from None


def _settle(file: Path, like: Path) -> None:
    """Gives a file the permissions of another, and puts it on the disk."""
    status = like.stat()
    with file.open("rb") as opened:
        with contextlib.suppress(PermissionError):  # only a member may give a file to a group
            os.fchown(opened.fileno(), -1, status.st_gid)
        with contextlib.suppress(PermissionError):  # FAT has no permissions
            os.fchmod(opened.fileno(), stat.S_IMODE(status.st_mode))
        os.fsync(opened.fileno())


def _move(file: Path, folder: Path) -> None:
    if file.exists():
        file.replace(folder / file.name)


@contextlib.contextmanager
def staged(folder: Path, superseded: Callable[[], list[Path]] = list) -> Iterator[Path]:
    """A place for files that move into `folder` once all are written. Until then, it does not change.

    Args:
        folder: Made if it is missing.
        superseded: Lists the older weights, which go. New weights take their permissions.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with (
        _as_os_error(folder),
        _sole_writer(folder),
        tempfile.TemporaryDirectory(prefix=_STAGE, dir=folder) as scratch,
    ):
        (stage := Path(scratch, "files")).mkdir()
        (fresh := Path(scratch, "fresh")).touch()  # what the umask allows: safetensors' files are private
        yield stage
        files = sorted(stage.iterdir(), key=lambda file: file.suffix != _WEIGHTS)
        older = superseded() if files else []
        for file in files:
            kin = [each for each in older if each.suffix == file.suffix == _WEIGHTS]
            _settle(file, next(each for each in (folder / file.name, *kin, fresh) if each.exists()))
        stale = [each for each in older if not (stage / each.name).exists()]
        run_to_the_end(
            [functools.partial(_move, file, folder) for file in files]
            + [functools.partial(each.unlink, missing_ok=True) for each in stale]
        )
