"""What a store needs of the place that holds its bytes, and a local folder as such a place."""

import os
import shutil
from pathlib import Path
from typing import Protocol

from filelock import FileLock

from rlscale.components.core.errors import RlscaleError
from rlscale.components.system.scratch import new_scratch_folder


class StoreUnavailable(RlscaleError):
    pass


class Backend(Protocol):
    """Keys are slash-separated. Every write is all or nothing, and durable when it returns."""

    def address(self, key: str) -> str:
        """Return the path or URL at which a person finds the key."""

    def read(self, key: str) -> bytes | None: ...

    def swap(self, key: str, expected: bytes | None, new: bytes) -> bool:
        """Write only if the key still holds `expected`, where None means that it is absent. Say whether it did."""

    def staging_folder(self) -> Path:
        """Make a local folder from which `move_in` is cheap."""

    def move_in(self, key: str, file: Path) -> None: ...

    def fetch(self, prefix: str) -> Path:
        """Return a local folder that holds the files under the prefix."""

    def forget(self, prefix: str) -> bool:
        """Drop any local copy of a key or folder. Returns False if this backend never makes copies."""

    def folders_with_files(self, prefix: str) -> list[str]:
        """List the folders under a prefix, including those that an unfinished upload has begun."""

    def size(self, prefix: str) -> int: ...

    def children(self, prefix: str) -> list[str]: ...

    def delete(self, prefix: str) -> None: ...


class LocalBackend:
    def __init__(self, root: Path) -> None:
        self.root = root

    def address(self, key: str) -> str:
        return str(self.root / key)

    def read(self, key: str) -> bytes | None:
        try:
            return (self.root / key).read_bytes()
        except FileNotFoundError:
            return None

    def swap(self, key: str, expected: bytes | None, new: bytes) -> bool:
        path = self.root / key
        path.parent.mkdir(parents=True, exist_ok=True)
        # The kernel drops the lock when its holder dies, so a crash leaves nothing to clean up.
        with FileLock(self.root / ".lock").acquire(poll_interval=0.002):
            if self.read(key) != expected:
                return False
            partial = self.root / ".partial"
            partial.write_bytes(new)
            self.move_in(key, partial)
        return True

    def staging_folder(self) -> Path:
        return new_scratch_folder(self.root / ".staging")

    def move_in(self, key: str, file: Path) -> None:
        path = self.root / key
        path.parent.mkdir(parents=True, exist_ok=True)
        _sync(file)
        file.replace(path)
        _sync(path.parent)

    def fetch(self, prefix: str) -> Path:
        return self.root / prefix

    def forget(self, prefix: str) -> bool:
        return False

    def folders_with_files(self, prefix: str) -> list[str]:
        return self.children(prefix)

    def size(self, prefix: str) -> int:
        return sum(path.stat().st_size for path in (self.root / prefix).rglob("*") if path.is_file())

    def children(self, prefix: str) -> list[str]:
        folder = self.root / prefix
        if not folder.is_dir():
            return []
        return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))

    def delete(self, prefix: str) -> None:
        if (self.root / prefix).exists():
            shutil.rmtree(self.root / prefix)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
