"""Checksummed, versioned records and folders of files. docs/store.md gives the layout."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar
from uuid import uuid4

from pydantic import BaseModel, ConfigDict

from rlscale.components.config.fields import store_address
from rlscale.components.errors import RlscaleError, UserError
from rlscale.components.hashing import content_id, digest, file_digest, open_file_digest
from rlscale.components.home import home, home_folder
from rlscale.components.storage.backend import Backend
from rlscale.components.storage.local import LocalBackend

STORE_FORMAT = 1


class DamagedStore(RlscaleError):
    def __init__(self, address: str, fault: str) -> None:
        super().__init__(address, fault)
        self.address, self.fault = address, fault

    def __str__(self) -> str:
        return (
            f"{self.address} {self.fault}. Restore it from a backup, or run the study under a new name to start afresh."
        )


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Files(Record):
    """An immutable folder in the store, and the SHA-256 of each file in it."""

    prefix: str
    sha256: dict[str, str]


R = TypeVar("R", bound=Record)


class Store:
    """One study's store."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    @property
    def address(self) -> str:
        return self.backend.address("")

    def find(self, key: str, kind: type[R]) -> R | None:
        return self._decode(key, self.backend.read(key), kind)

    def get(self, key: str, kind: type[R]) -> R:
        record = self.find(key, kind)
        if record is None:
            raise DamagedStore(self.backend.address(key), "is missing")
        return record

    def create(self, key: str, record: R) -> R:
        """Write once. Returns what the store then holds: another writer's record, if that came first."""
        return record if self.backend.swap(key, None, _encode(record)) else self.get(key, type(record))

    def get_or_create(self, key: str, kind: type[R], make: Callable[[], R]) -> R:
        return self.find(key, kind) or self.create(key, make())

    def update(self, key: str, kind: type[R], change: Callable[[R | None], R]) -> R:
        """Compare-and-swap; `change` runs again if someone else wrote in between."""
        while True:
            before = self.backend.read(key)
            record = change(self._decode(key, before, kind))
            if self.backend.swap(key, before, _encode(record)):
                return record

    @contextmanager
    def staging(self) -> Iterator[Path]:
        folder = self.backend.staging_folder()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def put_files(self, prefix: str, write: Callable[[Path], object]) -> Files:
        """Store what `write` puts in a folder, under a name that no other writer can have."""
        return self.put_staged(f"{prefix}-{uuid4().hex[:8]}", self.stage(write))

    def stage(self, write: Callable[[Path], object]) -> Path:
        folder = self.backend.staging_folder()
        try:
            write(folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return folder

    def put_staged(self, prefix: str, folder: Path) -> Files:
        """The folder is used up."""
        try:
            paths = sorted(path for path in folder.rglob("*") if path.is_file())
            names = [path.relative_to(folder).as_posix() for path in paths]
            sha256 = {name: self._move_in(f"{prefix}/{name}", folder / name) for name in names}
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        return Files(prefix=prefix, sha256=sha256)

    def _move_in(self, key: str, path: Path) -> str:
        """Returns the file's SHA-256, worked out while the disk or the network is busy with it."""
        with path.open("rb") as file, ThreadPoolExecutor(1) as thread:
            checksum = thread.submit(open_file_digest, file)
            self.backend.move_in(key, path)
            return checksum.result()

    def open_files(self, files: Files) -> Path:
        """A local folder with the files, checked against their checksums."""
        for name in (files.prefix, *files.sha256):
            if name.startswith("/") or ".." in name.split("/"):
                raise DamagedStore(self.address, f"names a file outside itself ({name})")
        try:
            return self._checked(files)
        except DamagedStore:
            # Only the local copy may be at fault.
            if self.backend.forget(files.prefix):
                return self._checked(files)
            raise

    def _checked(self, files: Files) -> Path:
        folder = self.backend.fetch(files.prefix)
        for name, expected in files.sha256.items():
            path = folder / name
            if not path.is_file() or file_digest(path) != expected:
                address = self.backend.address(f"{files.prefix}/{name}")
                raise DamagedStore(address, "does not match its checksum" if path.is_file() else "is missing")
        return folder

    def put_view(self, key: str, content: bytes) -> str:
        """Replace a file that is derived from the records, such as the report. Returns a local path to it."""
        with self.staging() as folder:
            (folder / "view").write_bytes(content)
            self.backend.move_in(key, folder / "view")
        if isinstance(self.backend, LocalBackend):
            return self.backend.address(key)
        copy = home_folder("views", content_id(self.address)) / key
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)
        return str(copy)

    def _decode(self, key: str, data: bytes | None, kind: type[R]) -> R | None:
        if data is None:
            return None
        address = self.backend.address(key)
        try:
            envelope = json.loads(data)
            if envelope["format"] > STORE_FORMAT:
                raise UserError(
                    f"{address} has format {envelope['format']}, and this rlscale reads up to "
                    f"{STORE_FORMAT}. Upgrade rlscale."
                )
            if digest(envelope["record"]) != envelope["sha256"]:
                raise DamagedStore(address, "does not match its checksum")
            return kind.model_validate(envelope["record"])
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedStore(address, "is not a readable record") from error


def _encode(record: Record) -> bytes:
    body = record.model_dump(mode="json")
    return json.dumps({"format": STORE_FORMAT, "sha256": digest(body), "record": body}).encode()


def store_at(address: str) -> Store:
    if not address.startswith("s3://"):
        return Store(LocalBackend(Path(address)))
    from rlscale.components.storage.s3 import S3Backend

    return Store(S3Backend(address))


def open_store(root: str | None, study_name: str, *, writable: bool = False) -> Store:
    """A remote store is tried first, and refused quickly if it cannot be used."""
    root = root or os.environ.get("RLSCALE_STORE") or str(home() / "store")
    try:
        root = store_address(root)
    except ValueError as error:
        raise UserError(f"RLSCALE_STORE {error}.") from None
    root = root if "://" in root else str(Path(root).expanduser().resolve())
    store = store_at(f"{root.rstrip('/')}/{study_name}".rstrip("/"))
    if check := getattr(store.backend, "check", None):
        check(writable=writable)
    return store
