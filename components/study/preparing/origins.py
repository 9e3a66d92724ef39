"""Telling apart study files that share a name, and so a store."""

import logging
from pathlib import Path

from pydantic import BaseModel

from rlscale.components.core.errors import UserError
from rlscale.components.core.hashing import content_id
from rlscale.components.core.records import Record
from rlscale.components.core.settings.schema import Study
from rlscale.components.storage.manifest import MANIFEST_KEY, Manifest
from rlscale.components.storage.store import Store
from rlscale.components.storage.study_file import load_study_file


class Origin(Record):
    """The study file that was last run with one set of training settings."""

    file: str


class StudyFile(BaseModel):
    """The file that a study was deployed from, and whether it sets the study's name."""

    path: str
    is_named: bool


def claim_store(store: Store, study: Study, file: Path, *, is_named: bool) -> None:
    """Record that a file is being run in a store. One that has only its file's name may not take another's store."""
    last_run = store.find(MANIFEST_KEY, Manifest)
    if last_run and not is_named and (other := _other_file(store, last_run.study, study, file)):
        raise name_is_taken(study, file, other, store.address)
    store.update(_origin_key(study), Origin, lambda _: Origin(file=str(file)))


def name_is_taken(study: Study, file: Path, other: Path, shared: str) -> UserError:
    return UserError(
        f"{file} and {other} are different studies, but both are named '{study.name}', so they would share "
        f"{shared}. Set `name` in {file.name}: to a new name, or to '{study.name}' to go on there."
    )


def is_another_study(earlier_file: Path, earlier: Study, study: Study, file: Path | None) -> bool:
    """Say whether a study came from another file, which trains differently and still has the same name."""
    if earlier_file == file or _origin_key(earlier) == _origin_key(study):
        return False
    try:
        return load_study_file(earlier_file).name == study.name
    except UserError:
        # It has been moved or removed, perhaps to become this file.
        return False


def require_own_results(store: Store, study: Study, file: Path | None, *, for_weights: bool = False) -> None:
    """Refuse to answer for one study file with another's results, and warn where that cannot be told."""
    last_run = store.find(MANIFEST_KEY, Manifest)
    if last_run is None or _origin_key(last_run.study) == _origin_key(study):
        return
    origin = store.find(_origin_key(last_run.study), Origin)
    if origin and origin.file == str(file):
        return
    # Results name their arms and settings, but nothing in an exported folder would show that it is another study's.
    if (other := _other_file(store, last_run.study, study, file)) or (for_weights and not origin):
        raise UserError(
            f"The study '{study.name}' in {store.address} was last run "
            f"from {other or 'another file or from Python, or with --set'}, "
            f"with other settings than {file or 'these'}. Set `name` to give each study a store of its own. "
            "`export --arm ID` reaches any arm that the store holds."
        )
    logging.getLogger("rlscale").warning(
        "Note: this is '%s' as it was last run, when its training settings were not those of %s. "
        "If these are different studies, set `name` in each.",
        study.name,
        file or "this study",
    )


def _other_file(store: Store, last_run: Study, study: Study, file: Path | None) -> Path | None:
    """Return the file that the store was last run from, if it is another study and still has the same name."""
    origin = store.find(_origin_key(last_run), Origin)
    return Path(origin.file) if origin and is_another_study(Path(origin.file), last_run, study, file) else None


def _origin_key(study: Study) -> str:
    training = study.model_dump(
        include={"models", "environments", "recipes", "seeds", "precision"}, exclude_defaults=True
    )
    return f"origins/{content_id(training)}.json"
