"""The store: records with a format version and a checksum, immutable folders of files, and what their damage costs."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from threading import Lock
from typing import TypeVar, cast
from uuid import uuid4

from cachetools import LRUCache, cached
from pydantic import ValidationError

from rlscale.components.core.errors import RlscaleError, UserError
from rlscale.components.core.hashing import content_id, digest, file_digest, open_file_digest
from rlscale.components.core.records import Files, Record
from rlscale.components.core.settings.schema import store_address
from rlscale.components.storage.backend import Backend, LocalBackend, StoreUnavailable
from rlscale.components.storage.migration import STORE_FORMAT, upgrade
from rlscale.components.system.home import home, home_folder

# The first pattern that matches a file's key gives the advice.
_COSTS = {
    r"/head\.json$": "It named the arm's newest checkpoint, which is found again from the checkpoints' records.",
    r"/checkpoints/step0+-": "It only named the base model, as the arm's own entry does, so nothing is lost.",
    r"/checkpoints/": (
        "It held one checkpoint's record, so the curve lacks that point and the metrics of the steps up to it. "
        "The other checkpoints are kept, and training goes on from the newest sound one."
    ),
    r"-optimizer/": (
        "It held one checkpoint's optimizer state. All scores and weights are kept, and training goes on from the "
        "checkpoint before, if the store still has that one's state."
    ),
    r"-weights/": (
        "It held one checkpoint's weights, which cannot be exported or scored on a new suite. "
        "Its scores so far and the other checkpoints are kept."
    ),
    r"/forecasts/": "It held one forecast. The scores are kept, and a forecast is never made after the fact.",
    r"/best-copy\.json$": "It named the copy of another trainer's best checkpoint, whose files are kept in best/.",
    r"^external/|trainer-log": "It described another trainer's run. The next `rlscale evaluate` writes it again.",
    r"^runs/": "It held an imported log, which no forecast uses until it is imported again.",
    r"^watches/": "It held an alert, which may now be raised again, or the points of a log that was since rotated.",
    r"(study|arm)\.json$": "It held a copy of the settings. `rlscale run` writes it again, and repeats no work.",
    r"^verdicts/.*/bill\.json$": "It held what a judge was paid. What the stored work cost is still counted.",
    r"^verdicts/.*/model\.json$": "It held the version of a judge's model, which its next verdict locks again.",
    r"^evaluations/.*\.json$": "It held one checkpoint's scores, which the next `rlscale run` measures again.",
    r"^evaluations/": "It held the text of one evaluation's samples. The scores are kept.",
    r"^models/(files/)?warm-": (
        "It held a warm start. Results so far are kept, but a new arm of that model, or one with LoRA, a critic or a "
        "KL penalty, needs it to train."
    ),
    r"": "It held prepared input, which `rlscale run` makes again from an unchanged source. No result is lost.",
}

# Another writer can change a record and change it back, so one such refusal proves nothing.
_MOST_REFUSALS_WITHOUT_A_CHANGE = 5
_MOST_BYTES_KEPT_DECODED = 2**24


R = TypeVar("R", bound=Record)


class DamagedStore(RlscaleError):
    """One file of the store is missing, or is not as it was written."""

    def __init__(self, address: str, fault: str, key: str, sha256: str = "") -> None:
        super().__init__(address, fault, key, sha256)
        self.address, self.fault, self.key, self.sha256 = address, fault, key, sha256

    def __str__(self) -> str:
        cost = next(cost for pattern, cost in _COSTS.items() if re.search(pattern, self.key))
        return f"{self.address} {self.fault}. {cost} If you have a backup of the file, restore it."


class Store:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.damage: dict[str, DamagedStore] = {}
        """The damaged files that have been met so far, by key."""
        self.replaced: dict[str, DamagedStore] = {}
        """The damaged records that have since been written again."""

    @property
    def address(self) -> str:
        return self.backend.address("")

    def find(self, key: str, kind: type[R]) -> R | None:
        """Return the record, or None if it is absent or damaged. Damage is kept in `damage`, to be shown."""
        return self._decode(key, self.backend.read(key), kind)

    def get(self, key: str, kind: type[R]) -> R:
        """Return a record that must exist."""
        if (record := self.find(key, kind)) is None:
            raise self.note_missing(key)
        return record

    def note_missing(self, key: str) -> DamagedStore:
        """Count a record that ought to exist, and that `find` did not give, as damage."""
        return self.damage.setdefault(key, DamagedStore(self.backend.address(key), "is missing", key))

    def create(self, key: str, record: R) -> R:
        """Write a record once, and return what the store then holds, which is another writer's if that came first."""
        if self.backend.swap(key, None, _encode(record)):
            return record
        return self.find(key, type(record)) or self.update(key, type(record), lambda sound: sound or record)

    def get_or_create(self, key: str, kind: type[R], make: Callable[[], R]) -> R:
        return self.find(key, kind) or self.create(key, make())

    def update(self, key: str, kind: type[R], change: Callable[[R | None], R]) -> R:
        """Change a record by compare-and-swap. If someone else wrote in between, `change` is called again."""
        before, refusals = self.backend.read(key), 0
        while refusals < _MOST_REFUSALS_WITHOUT_A_CHANGE:
            record = change(self._decode(key, before, kind))
            if before and key in self.damage:
                self.backend.swap(f"damaged/{key}", None, before)
            if self.backend.swap(key, before, _encode(record)):
                if key in self.damage:
                    self.replaced[key] = self.damage.pop(key)
                return record
            now = self.backend.read(key)
            refusals = refusals + 1 if now == before else 0
            before = now
        raise StoreUnavailable(
            f"The server refuses to replace {self.backend.address(key)}, though nobody else has changed it. "
            "Its conditional writes do not work: check any proxy or cache in front of it, or use another store."
        )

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

    def put_staged(self, prefix: str, folder: Path, known: dict[str, str] | None = None) -> Files:
        """Move a staged folder's files into the store, and remove the folder. `known` has checksums already made."""
        try:
            paths = sorted(path for path in folder.rglob("*") if path.is_file())
            names = [path.relative_to(folder).as_posix() for path in paths]
            sha256 = {name: self._move_in(f"{prefix}/{name}", folder / name, (known or {}).get(name)) for name in names}
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        return Files(prefix=prefix, sha256=sha256)

    def _move_in(self, key: str, path: Path, known: str | None) -> str:
        """Move a file into the store, and return its SHA-256, which is worked out in the meantime."""
        if known:
            self.backend.move_in(key, path)
            return known
        with path.open("rb") as file, ThreadPoolExecutor(1) as thread:
            checksum = thread.submit(open_file_digest, file)
            self.backend.move_in(key, path)
            return checksum.result()

    def open_files(self, files: Files) -> Path:
        """Return a local folder with the files, having checked each against its checksum."""
        for name in (files.prefix, *files.sha256):
            if name.startswith("/") or ".." in name.split("/"):
                raise RlscaleError(
                    f"{self.address} names a file outside itself ({name}). Use only a store that you trust."
                )
        try:
            return self._checked(files)
        except DamagedStore:
            # Perhaps only the local copy is at fault.
            if self.backend.forget(files.prefix):
                return self._checked(files)
            raise

    def _checked(self, files: Files) -> Path:
        folder = self.backend.fetch(files.prefix)
        for name, expected in files.sha256.items():
            path, key = folder / name, f"{files.prefix}/{name}"
            if not path.is_file() or file_digest(path) != expected:
                fault = "does not match its checksum" if path.is_file() else "is missing"
                self.damage[key] = DamagedStore(self.backend.address(key), fault, key, expected)
                raise self.damage[key]
            self.damage.pop(key, None)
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
        try:
            record, _ = _decoded(data, kind)
        except _Damaged as fault:
            self.backend.forget(key)
            self.damage[key] = DamagedStore(self.backend.address(key), str(fault), key)
            return None
        except UserError as error:
            raise UserError(f"{self.backend.address(key)} {error} Upgrade rlscale.") from error
        self.damage.pop(key, None)
        return cast(R, record)


class _Damaged(Exception):
    pass


# A study reads the same records again and again, and checking one takes far longer than reading it.
@cached(LRUCache(_MOST_BYTES_KEPT_DECODED, getsizeof=itemgetter(1)), lock=Lock())
def _decoded(data: bytes, kind: type[Record]) -> tuple[Record, int]:
    """Return the record that some bytes hold, and their number."""
    try:
        envelope = json.loads(data)
        written_in = envelope["format"]
        if written_in > STORE_FORMAT:
            raise UserError(f"has format {written_in}, and this rlscale reads up to {STORE_FORMAT}.")
        if digest(envelope["record"]) != envelope["sha256"]:
            raise _Damaged("does not match its checksum")
    except (ValueError, KeyError, TypeError):
        raise _Damaged("is not a readable record") from None
    try:
        return kind.model_validate(upgrade(envelope["record"], kind, written_in)), len(data)
    except ValidationError as error:
        raise UserError("is whole, but holds what this rlscale does not know.") from error


def _encode(record: Record) -> bytes:
    body = record.model_dump(mode="json")
    return json.dumps({"format": STORE_FORMAT, "sha256": digest(body), "record": body}).encode()


def store_at(address: str) -> Store:
    if not address.startswith("s3://"):
        return Store(LocalBackend(Path(address)))
    from rlscale.components.storage.s3 import S3Backend

    return Store(S3Backend(address))


def open_store(root: str | None, study_name: str, *, writable: bool = False) -> Store:
    """Open a study's store. A remote one is tried first, and refused quickly if it cannot be used."""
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


def stored_study_names() -> list[str]:
    everything = open_store(None, "").backend
    return [name for name in everything.children("") if everything.read(f"{name}/study.json")]


@contextmanager
def preview(store: Store) -> Iterator[Store]:
    """Yield a view of a store whose writes go to a scratch folder, for trying a study without locking anything."""
    with tempfile.TemporaryDirectory(prefix="rlscale-plan-") as scratch:
        yield Store(_Overlay(Path(scratch), store.backend))
