"""What a store needs from the place that holds its bytes."""

from pathlib import Path
from typing import Protocol

from rlscale.components.errors import RlscaleError


class StoreUnavailable(RlscaleError):
    pass


class Backend(Protocol):
    """Keys are slash-separated. Every write is all or nothing, and durable when it returns."""

    def address(self, key: str) -> str:
        """Where a person finds the key."""

    def read(self, key: str) -> bytes | None: ...

    def swap(self, key: str, expected: bytes | None, new: bytes) -> bool:
        """Write only if the key still holds `expected` (None: only if it is absent)."""

    def staging_folder(self) -> Path:
        """A new local folder from which `move_in` is cheap."""

    def move_in(self, key: str, file: Path) -> None: ...

    def fetch(self, prefix: str) -> Path:
        """A local folder that holds the files under the prefix."""

    def forget(self, prefix: str) -> bool:
        """Drop the local copy that `fetch` made. False if it makes none."""

    def folders_with_files(self, prefix: str) -> list[str]:
        """Those that an unfinished upload has begun, too."""

    def size(self, prefix: str) -> int: ...

    def children(self, prefix: str) -> list[str]: ...

    def delete(self, prefix: str) -> None: ...
