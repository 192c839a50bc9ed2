"""Keeps compiled code in memory and on disk, for any number of threads and processes.

A disk entry is a format tag, a checksum of its key and content, and the content. It is published by
an atomic rename, so no lock is needed between processes. Any fault of the disk is only a miss.
"""

import contextlib
import functools
import hashlib
import os
import stat
import tempfile
import threading
import time
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

_FORMAT = b"ck_jax cache 1\n"
_ENTRY, _UNFINISHED = ".ckcode", ".ckpart"
_ABANDONED_SECONDS = 3600  # an unfinished entry this old was left by a killed process
_MIB = 2**20


def folder() -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ck_jax")
    return Path(os.path.expanduser(os.environ.get("CK_JAX_CACHE_DIR") or default))


def publish(path: Path, content: bytes) -> None:
    """Writes a file so that a reader sees either the old one or all of the new."""
    descriptor, unfinished = tempfile.mkstemp(_UNFINISHED, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(unfinished, path)
    finally:
        Path(unfinished).unlink(missing_ok=True)


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user, or root, can have written it. Entries are run as native code."""
    shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid in (os.geteuid(), 0) and not shared


@functools.cache
def _warn_once(path: Path, cause: str) -> None:
    warnings.warn(
        f"ck_jax is not keeping compiled kernels in {path}: {cause}. Each process will compile "
        "them again; set CK_JAX_CACHE_DIR to a writable folder of your own.",
        RuntimeWarning,
        stacklevel=1,
    )


def _seal(key: str, content: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(key.encode() + content).digest()


class Cache:
    """Drops the least recently used entries to stay within each of its limits."""

    def __init__(self, memory_bytes: int = 64 * _MIB, disk_bytes: int = 1024 * _MIB) -> None:
        self._memory_bytes, self._disk_bytes = memory_bytes, disk_bytes
        self._lock = threading.Lock()
        self._memory: OrderedDict[str, bytes] = OrderedDict()
        self._held_bytes = 0
        self._key_locks: weakref.WeakValueDictionary[str, threading.RLock]
        self._key_locks = weakref.WeakValueDictionary()
        self._bytes_until_trim = 0

    def get(self, key: str, make: Callable[[], bytes]) -> bytes:
        """The content under the hash `key`. Threads that miss together call `make` once."""
        with self._lock:
            key_lock = self._key_locks.setdefault(key, threading.RLock())
        with key_lock:
            content = self._memory.get(key)
            if content is None:
                content = self._read(key)
            if content is None:
                content = make()
                self._write(key, content)
            self._remember(key, content)
        return content

    def holds(self, key: str) -> bool:
        """Whether there is an entry under `key`. `get` may yet find it damaged."""
        return key in self._memory or os.path.exists(folder() / (key + _ENTRY))

    def _remember(self, key: str, content: bytes) -> None:
        with self._lock:
            self._held_bytes += len(content) - len(self._memory.pop(key, b""))
            self._memory[key] = content
            while self._held_bytes > self._memory_bytes:
                self._held_bytes -= len(self._memory.popitem(last=False)[1])

    def _read(self, key: str) -> bytes | None:
        path = folder() / (key + _ENTRY)
        try:
            if not _is_private(path.parent.stat()):
                return None
            with path.open("rb") as file:
                if not _is_private(os.fstat(file.fileno())):
                    return None
                seal, content = file.read(len(_seal(key, b""))), file.read()
        except OSError:
            return None
        if seal != _seal(key, content):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # marks it as recently used
        return content

    def _write(self, key: str, content: bytes) -> None:
        root = folder()
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not _is_private(root.stat()):
                _warn_once(root, "other users can write to it")
                return
            publish(root / (key + _ENTRY), _seal(key, content) + content)
            # Listing the folder is slow, so only the first write and every few megabytes do it.
            self._bytes_until_trim -= len(content)
            if self._bytes_until_trim <= 0:
                self._bytes_until_trim = self._disk_bytes // 64
                self._trim(root)
        except OSError as error:
            _warn_once(root, error.strerror or str(error))

    def _trim(self, root: Path) -> None:
        entries = []
        for item in os.scandir(root):
            with contextlib.suppress(FileNotFoundError):  # another process is trimming too
                status = item.stat(follow_symlinks=False)
                age = time.time() - status.st_mtime
                if item.name.endswith(_ENTRY):
                    entries.append((status.st_mtime_ns, status.st_size, item.path))
                elif item.name.endswith(_UNFINISHED) and age > _ABANDONED_SECONDS:
                    os.unlink(item.path)
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            total += size
            if total > self._disk_bytes:
                Path(path).unlink(missing_ok=True)


CACHE = Cache()
