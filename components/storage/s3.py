"""A store's bytes in S3, or in a server like it."""

import os
import shutil
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

import boto3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from filelock import FileLock
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_exponential

from rlscale.components.core.errors import UserError
from rlscale.components.core.hashing import content_id
from rlscale.components.storage.backend import StoreUnavailable
from rlscale.components.system.home import home_folder
from rlscale.components.system.scratch import new_scratch_folder

_UNTIL_PATIENCE_ENDS = Retrying(stop=stop_after_delay(900), wait=wait_exponential(0.4, max=5), reraise=True)
_BOTO_ERRORS = (BotoCoreError, ClientError, Boto3Error)
_SECONDS_IN_CACHE = 3600.0
_TRANSFER = TransferConfig(multipart_threshold=2**24, multipart_chunksize=2**24, max_concurrency=8)
_CHANGING = ("head.json", "study.json")
_RACE_LOST = ("PreconditionFailed", "NoSuchKey")
# S3 asks for these to be sent again, though their status, 409 or 400, blames the client.
_PASSING = ("ConditionalRequestConflict", "OperationAborted", "RequestTimeout", "IncompleteBody")
# The ways in which servers refuse the checksums that boto3 adds to an upload.
_CHECKSUM_REFUSED = (
    "XAmzContentSHA256Mismatch",
    "MissingContentLength",
    "InvalidArgument",
    "BadDigest",
    "NotImplemented",
    "SignatureDoesNotMatch",
)
_CREDENTIALS = (
    "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, to a role that can read and write there."
)

T = TypeVar("T")


def _client(*, quick: bool) -> Any:
    return _client_for(quick, tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))))


@cache
def _client_for(quick: bool, _variables: object) -> Any:
    timeouts: dict[str, Any] = {"connect_timeout": 4, "read_timeout": 4 if quick else 60}
    retries: Any = {"mode": "standard", "total_max_attempts": 1 if quick else 3}
    return boto3.Session().client("s3", config=Config(**timeouts, retries=retries, max_pool_connections=32))


def _code(error: BaseException | None) -> tuple[str, int]:
    """Return the server's name for an error and its HTTP status, which is 0 if no server answered."""
    while error is not None and not isinstance(error, ClientError):
        error = error.__cause__ or error.__context__
    if error is None:
        return "", 0
    return error.response.get("Error", {}).get("Code", ""), error.response["ResponseMetadata"]["HTTPStatusCode"]


class S3Backend:
    def __init__(self, address: str) -> None:
        self._bucket, _, prefix = address.removeprefix("s3://").partition("/")
        self._prefix = "".join(f"{part}/" for part in prefix.split("/") if part)
        self._seen: dict[str, tuple[bytes, str]] = {}

    def address(self, key: str) -> str:
        return f"s3://{self._bucket}/{self._prefix}{key}".rstrip("/")

    def check(self, *, writable: bool) -> None:
        """Try the bucket and the credentials within seconds, so that a mistake is not waited out like an outage."""
        try:
            client = _client(quick=True)
            client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)
            # Some servers list a missing bucket as empty.
            client.head_bucket(Bucket=self._bucket)
            if writable:
                self._require_conditional_writes(client)
        except (BotoCoreError, ClientError, ValueError) as error:
            raise UserError(f"Cannot use the store {self.address('')}: {_explain(error)}") from None

    def read(self, key: str) -> bytes | None:
        if key in self._seen and not key.endswith(_CHANGING):
            return self._seen[key][0]
        return self._get(key)

    def swap(self, key: str, expected: bytes | None, new: bytes) -> bool:
        if expected is None:
            # A write whose reply was lost is sent again, and then loses to itself.
            return self._put(key, new, IfNoneMatch="*") or self._get(key) == new
        if self._seen.get(key, (None, ""))[0] != expected:
            self._get(key)
        content, current = self._seen.get(key, (None, ""))
        if content != expected:
            return False
        for tag in _spellings(current):
            if self._put(key, new, IfMatch=tag) or self._get(key) == new:
                return True
            if self._seen.get(key) != (content, current):
                break
        return False

    def staging_folder(self) -> Path:
        return new_scratch_folder(home_folder("cache", "staging"))

    def move_in(self, key: str, file: Path) -> None:
        self._patiently(lambda s3: s3.upload_file(str(file), **self._at(key), Config=_TRANSFER))

    def fetch(self, prefix: str) -> Path:
        folder = self._cached(prefix)
        with FileLock(folder.parent / "lock"):
            if not folder.is_dir():
                for old in folder.parent.iterdir():
                    if old.is_dir() and time.time() - old.stat().st_mtime > _SECONDS_IN_CACHE:
                        shutil.rmtree(old, ignore_errors=True)
                partial = self.staging_folder()
                for key in self.objects(prefix):
                    self.download(key, partial, key.removeprefix(f"{prefix}/"))
                partial.rename(folder)
            os.utime(folder)
        return folder

    def forget(self, prefix: str) -> bool:
        self._seen.pop(prefix, None)
        shutil.rmtree(self._cached(prefix), ignore_errors=True)
        return True

    def children(self, prefix: str) -> list[str]:
        start = self._folder(prefix)
        names = [
            entry.get("Prefix") or entry["Key"]
            for page in self._pages("list_objects_v2", Prefix=start, Delimiter="/")
            for entry in page.get("CommonPrefixes", []) + page.get("Contents", [])
        ]
        return sorted({name.removeprefix(start).partition("/")[0] for name in names} - {""})

    def folders_with_files(self, prefix: str) -> list[str]:
        """List folders by their objects, since SeaweedFS goes on listing an emptied folder for a while."""
        keys = [key for key in self.objects(prefix) if not key.endswith("/")]
        keys += [upload["Key"].removeprefix(self._prefix) for upload in self._unfinished_uploads(prefix)]
        return sorted({key.removeprefix(f"{prefix}/").partition("/")[0] for key in keys})

    def size(self, prefix: str) -> int:
        return sum(each["Size"] for each in self.objects(prefix).values())

    def delete(self, prefix: str) -> None:
        for upload in self._unfinished_uploads(prefix):
            self._call("abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])
        for key in self.objects(prefix):
            self._call("delete_object", Key=self._prefix + key)
            self._seen.pop(key, None)
        self.forget(prefix)

    def download(self, key: str, folder: Path, name: str) -> None:
        if (path := (folder / name).resolve()).is_relative_to(folder.resolve()) and not name.endswith("/") and name:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._patiently(lambda s3: s3.download_file(**self._at(key), Filename=str(path), Config=_TRANSFER))

    def objects(self, prefix: str) -> dict[str, Any]:
        """Return what the server tells of each object under a prefix, by its key."""
        pages = self._pages("list_objects_v2", Prefix=self._folder(prefix))
        return {each["Key"].removeprefix(self._prefix): each for page in pages for each in page.get("Contents", [])}

    def read_start(self, key: str, size: int) -> bytes | None:
        def get(s3: Any) -> bytes:
            return bytes(s3.get_object(**self._at(key), Range=f"bytes=0-{max(size - 1, 0)}")["Body"].read())

        return self._patiently(get, ("NoSuchKey", "InvalidRange"))

    def _at(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _folder(self, prefix: str) -> str:
        return f"{self._prefix}{prefix}/" if prefix else self._prefix

    def _cached(self, prefix: str) -> Path:
        return home_folder("cache", "s3") / content_id(self.address(prefix))

    def _get(self, key: str) -> bytes | None:
        def get(s3: Any) -> tuple[bytes, str]:
            reply = s3.get_object(**self._at(key))
            return reply["Body"].read(), reply["ETag"]

        found = self._patiently(get, ("NoSuchKey",))
        if found:
            self._seen[key] = found
            return found[0]
        self._seen.pop(key, None)
        return None

    def _put(self, key: str, content: bytes, **condition: str) -> bool:
        reply = self._patiently(lambda s3: s3.put_object(**self._at(key), Body=content, **condition), _RACE_LOST)
        if reply:
            self._seen.pop(key, None)
        return bool(reply)

    def _unfinished_uploads(self, prefix: str) -> list[dict[str, str]]:
        """List the multipart uploads that never finished. They are billed, though no listing of objects shows them."""
        # MinIO takes a prefix for a whole key, and then lists none.
        pages = self._pages("list_multipart_uploads", ("AccessDenied",))
        return [
            each for page in pages for each in page.get("Uploads", []) if each["Key"].startswith(self._folder(prefix))
        ]

    def _pages(self, operation: str, ignored: tuple[str, ...] = (), **options: str) -> list[Any]:
        pages = self._patiently(
            lambda s3: list(s3.get_paginator(operation).paginate(Bucket=self._bucket, **options)), ignored
        )
        return pages or []

    def _call(self, operation: str, **options: str) -> None:
        self._patiently(
            lambda s3: getattr(s3, operation)(Bucket=self._bucket, **options), ("NoSuchKey", "NoSuchUpload")
        )

    def _patiently(self, action: Callable[[Any], T], ignored: tuple[str, ...] = ()) -> T | None:
        """Do an action, waiting out any outage. Returns None if the server answers with one of the ignored errors."""

        def is_outage(error: BaseException) -> bool:
            code, status = _code(error)
            passes = code in _PASSING or status in (0, 408, 429) or status >= 500
            return isinstance(error, _BOTO_ERRORS) and code not in ignored and passes

        try:
            return _UNTIL_PATIENCE_ENDS.copy(retry=retry_if_exception(is_outage))(action, _client(quick=False))
        except _BOTO_ERRORS as error:
            if _code(error)[0] in ignored:
                return None
            raise StoreUnavailable(f"The store {self.address('')} failed: {_explain(error)} Then run again.") from None

    def _require_conditional_writes(self, client: Any) -> None:
        """Require that a write succeeds if its condition holds, and only then."""
        probe = self._at(f".probe-{uuid4().hex}")

        def is_written(**condition: str) -> bool:
            try:
                client.put_object(**probe, Body=uuid4().bytes, **condition)
            except ClientError as error:
                if _code(error)[1] not in (400, 409, 412, 501):
                    raise
                return False
            return True

        # With no condition, so that a fault here is that of any upload.
        client.put_object(**probe, Body=b"")
        try:
            client.delete_object(**probe)
            works = is_written(IfNoneMatch="*") and not is_written(IfNoneMatch="*")
            if works:
                tags = _spellings(client.head_object(**probe)["ETag"])
                outdated = next((tag for tag in tags if is_written(IfMatch=tag)), None)
                works = outdated is not None and not is_written(IfMatch=outdated)
        finally:
            client.delete_object(**probe)
        if not works:
            raise UserError(
                f"The server of {self.address('')} refuses or ignores conditional writes, which keep two runs from "
                "overwriting each other. Use AWS S3, or a recent SeaweedFS or MinIO."
            )


def _spellings(tag: str) -> tuple[str, str]:
    """Spell an ETag as HTTP asks, and then as Ceph and DigitalOcean Spaces do, which refuse its quotes."""
    return tag, tag.strip('"')


def _explain(error: Exception) -> str:
    """Describe an error by its code and kind alone, since a server's own message can quote the access key."""
    (code, status), kind = _code(error), type(error).__name__
    if code == "NoSuchBucket" or status == 404 or kind == "ParamValidationError":
        return "there is no such bucket. Create it, or correct `store`."
    if code in _CHECKSUM_REFUSED and getattr(error, "operation_name", "") == "PutObject":
        return (
            f"the server refused an upload ({code}), as those do that lack boto3's checksums. "
            "Set AWS_REQUEST_CHECKSUM_CALCULATION=when_required."
        )
    if (status in (400, 401, 403) and code not in _PASSING) or "Credential" in kind or kind == "ProfileNotFound":
        return f"the credentials are missing or were refused ({code or kind}). {_CREDENTIALS}"
    return f"the server cannot be reached or is failing ({code or kind}). Check AWS_ENDPOINT_URL and the server."
