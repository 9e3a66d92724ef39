"""A store's bytes in a local folder."""

import fcntl
import os
import shutil
from pathlib import Path

from rlscale.components.processes.scratch import new_scratch_folder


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
        with (self.root / ".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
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
