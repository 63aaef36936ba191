"""Replacing a file so that a kill, a full disk or a power cut leaves the old one or the new."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterable
from typing import TypeAlias

FilePath: TypeAlias = "str | os.PathLike[str]"


def as_path(path: object) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be a string or a Path, got {type(path).__name__}")
    return os.path.expanduser(os.fsdecode(path))


def check_regular(path: str) -> os.stat_result:
    """Renaming over a device would destroy it, and reading a pipe could wait for ever."""
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"path must name a regular file, got {path!r}")
    return status


def replace_file(path: FilePath, *content: bytes | memoryview) -> None:
    """Like a plain write, this follows links, and keeps and obeys an old file's permissions."""
    path = as_path(path)
    try:
        _replace(os.path.realpath(path), content, _writable_status(path))
    except OSError as error:
        # The caller has never heard of the temporary file.
        raise OSError(error.errno, error.strerror, path) from None


def _writable_status(path: str) -> os.stat_result | None:
    try:
        status = check_regular(path)
    except FileNotFoundError:
        if not os.path.basename(path):
            raise
        return None
    os.close(os.open(path, os.O_WRONLY))
    return status


def _replace(
    target: str, content: Iterable[bytes | memoryview], old: os.stat_result | None
) -> None:
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, f".lstmfast-{os.urandom(8).hex()}.tmp")
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666)
    try:
        with open(descriptor, "wb") as file:
            if old:
                _copy_access(descriptor, old)
            file.writelines(content)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, target)
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)
        raise
    _sync_folder(folder)


def _copy_access(descriptor: int, old: os.stat_result) -> None:
    """As far as this user and this file system allow."""
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def _sync_folder(folder: str) -> None:
    """Make the rename durable. Some mounts cannot, and the file is in place all the same."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
