"""The folder or S3 prefix that another trainer writes to. It is only ever read, and any file may go at any time."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rlscale.components.core.errors import UserError
from rlscale.components.core.hashing import content_id
from rlscale.components.core.settings.schema import store_address
from rlscale.components.storage.backend import StoreUnavailable
from rlscale.components.system.fingerprints import fingerprint_of

_DEEPEST, _MOST_FILES = 6, 200_000


@dataclass(frozen=True)
class SavedFile:
    size: int
    modified: float


class TrainerFolder:
    """Names are slash-separated paths in the folder. A file that has gone raises FileNotFoundError."""

    def __init__(self, address: str, pattern: str) -> None:
        self.address = address
        self.pattern = pattern
        """Which of the folder's runs was asked for, as in step*_lr1e-5. It is empty if none was."""
        self.files: dict[str, SavedFile] = {}
        """What the folder held when it was opened."""
        self._list_files()

    def _list_files(self) -> None:
        address = self.address
        for place, folders, names in os.walk(address, followlinks=True):
            inner = Path(place).relative_to(address)
            folders[:] = [name for name in folders if len(inner.parts) < _DEEPEST and not name.startswith(".")]
            for name in names:
                with suppress(OSError):
                    stat = Path(place, name).stat()
                    self.files[(inner / name).as_posix()] = SavedFile(stat.st_size, stat.st_mtime)
            if len(self.files) > _MOST_FILES:
                raise UserError(f"{address} holds over {_MOST_FILES:,} files, the limit. Name one run's own folder.")

    def read(self, name: str, most: int) -> bytes:
        with Path(self.address, name).open("rb") as file:
            return file.read(most)

    def fingerprint(self, names: Sequence[str]) -> str:
        """Identify some files' content."""
        return fingerprint_of([Path(self.address, name) for name in names])

    def fetch(self, name: str, destination: Path) -> None:
        """Make a file readable at a local path."""
        destination.symlink_to(Path(self.address, name))

    def copy(self, name: str, destination: Path) -> None:
        """Make a local copy of a file, which outlasts the trainer's own."""
        shutil.copyfile(Path(self.address, name), destination)


class _S3Folder(TrainerFolder):
    """It reads through the store's own client, so the two find the same server and credentials."""

    def _list_files(self) -> None:
        from rlscale.components.storage.s3 import S3Backend

        self._backend = S3Backend(self.address)
        self._backend.check(writable=False)
        listed = self._backend.objects("")
        self._tags = {key: each["ETag"] for key, each in listed.items()}
        self.files = {key: SavedFile(each["Size"], each["LastModified"].timestamp()) for key, each in listed.items()}

    def read(self, name: str, most: int) -> bytes:
        if (start := self._backend.read_start(name, most)) is None:
            raise FileNotFoundError(name)
        return start

    def fingerprint(self, names: Sequence[str]) -> str:
        """Use the server's own tags, so that no checkpoint is downloaded only to be named."""
        if missing := [name for name in names if name not in self._tags]:
            raise FileNotFoundError(missing[0])
        return content_id([self._tags[name] for name in names])

    def fetch(self, name: str, destination: Path) -> None:
        try:
            self._backend.download(name, destination.parent, destination.name)
        except StoreUnavailable:
            # This raises instead if the cause is that the trainer has deleted it.
            self.read(name, 1)
            raise

    copy = fetch


def folder_address(folder: str | Path) -> str:
    if "://" not in str(folder):
        return str(Path(folder).expanduser().resolve())
    try:
        return store_address(str(folder)).rstrip("/")
    except ValueError as error:
        raise UserError(f"The folder of checkpoints {error}.") from None


def split_pattern(address: str) -> tuple[str, str]:
    """Part an address such as runs/step*_lr1e-5 into its folder and its pattern, which may be empty."""
    if "*" not in address:
        return address, ""
    folder = address.partition("*")[0].rpartition("/")[0]
    return folder, address.removeprefix(f"{folder}/")


def open_folder(address: str) -> TrainerFolder:
    kind = _S3Folder if address.startswith("s3://") else TrainerFolder
    return kind(*split_pattern(address))
