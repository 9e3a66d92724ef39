"""Naming large files by their content, without reading them each time."""

import json
from collections.abc import Sequence
from pathlib import Path

from rlscale.components.core.hashing import content_id, file_digest
from rlscale.components.system.home import home_folder


def fingerprint_of(paths: Sequence[Path]) -> str:
    # Hashing large weights takes minutes, so the result is kept until a file is touched.
    stamps = [[str(path), (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns] for path in paths]
    cached = home_folder("cache") / f"model-{content_id(stamps)}.json"
    try:
        return str(json.loads(cached.read_text()))
    except (OSError, ValueError):
        fingerprint = content_id({path.name: file_digest(path) for path in paths})
        cached.write_text(json.dumps(fingerprint))
        return fingerprint
