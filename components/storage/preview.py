"""A store whose writes go to a scratch folder, for trying a study without locking anything."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlscale.components.storage.backend import Backend
from rlscale.components.storage.local import LocalBackend
from rlscale.components.storage.store import Store


class _Overlay(LocalBackend):
    def __init__(self, scratch: Path, below: Backend) -> None:
        super().__init__(scratch)
        self._below = below

    def address(self, key: str) -> str:
        return self._below.address(key)

    def read(self, key: str) -> bytes | None:
        return super().read(key) or self._below.read(key)

    def fetch(self, prefix: str) -> Path:
        return super().fetch(prefix) if super().children(prefix) else self._below.fetch(prefix)

    def children(self, prefix: str) -> list[str]:
        return sorted({*super().children(prefix), *self._below.children(prefix)})


@contextmanager
def preview(store: Store) -> Iterator[Store]:
    with tempfile.TemporaryDirectory(prefix="rlscale-plan-") as scratch:
        yield Store(_Overlay(Path(scratch), store.backend))
