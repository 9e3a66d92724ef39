"""Pinning a model in the store, and finding its weights and tokenizer again: on a disk, on the hub or on a mirror."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlscale.components.core.arm import Adapter, Arm, LockedModel
from rlscale.components.core.errors import RlscaleError, UserError, first_line
from rlscale.components.core.hashing import content_id
from rlscale.components.core.ledger import Ledger
from rlscale.components.core.records import Files, Record
from rlscale.components.core.settings.schema import Model
from rlscale.components.models import adapters
from rlscale.components.storage.store import Store
from rlscale.components.system.fingerprints import fingerprint_of
from rlscale.components.system.home import home_folder

PROCESSOR_FILES = "*processor_config.json"
_SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken")
_WEIGHT_FILES = "model*.safetensors"
_PICKLE_FIX = "Pickled weights are never loaded: save the model again with save_pretrained, and use that folder."


def lock_model(store: Store, model: Model) -> LockedModel:
    """Return a model as the store has pinned it, pinning it first if it is new."""
    content: object
    if model.source == "scratch":
        content = ["scratch", model.scratch.model_dump()]
    elif model.source.startswith("/") and adapters.is_adapter(folder := Path(model.source)):
        content = [model.source, _base_of(store, folder, model).fingerprint, _files_fingerprint(folder)]
    elif model.source.startswith("/"):
        content = [model.source, _folder_fingerprint(Path(model.source))]
    else:
        content = [model.source, model.revision]
    return store.get_or_create(f"models/{content_id(content)}.json", LockedModel, lambda: _lock(store, model))


def base_folder(store: Store, model: LockedModel) -> Path:
    """Return a local folder with the base model's weights, downloading them if need be."""
    if adapter := model.adapter:
        base = model.model_copy(update={"adapter": None, "fingerprint": adapter.base_fingerprint})
        folders = base_folder(store, base), store.open_files(adapter.files), store.open_files(model.tokenizer)
        return adapters.merged_folder(*folders, home_folder("cache") / f"merged-{model.fingerprint}")
    if model.weights:
        return store.open_files(model.weights)
    if model.revision:
        return download(model.source, model.revision, (*_SMALL_FILES, _WEIGHT_FILES))
    if _folder_fingerprint(Path(model.source)) != model.fingerprint:
        raise RlscaleError(f"The model in {model.source} changed during the run. Restore it, or run again.")
    return Path(model.source)


def load_tokenizer(store: Store, model: LockedModel) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(store.open_files(model.tokenizer), trust_remote_code=False)


def _lock(store: Store, model: Model) -> LockedModel:
    from rlscale.components.models.loading import describe

    weights, revision = None, None
    if model.source == "scratch":
        from rlscale.components.models.scratch_model import write_scratch_model

        weights = store.put_files("models/files/scratch", lambda path: write_scratch_model(model.scratch, path))
        folder = store.open_files(weights)
        fingerprint = content_id([weights.sha256["model.safetensors"], model.scratch.model_dump()])
    elif model.source.startswith("/"):
        if adapters.is_adapter(folder := Path(model.source)):
            return _lock_adapter(store, folder, model)
        fingerprint = _folder_fingerprint(folder)
    else:
        folder = download(model.source, model.revision, _SMALL_FILES)
        revision = folder.name
        if adapters.is_adapter(folder) and not (folder / "config.json").is_file():
            return _lock_adapter(store, download(model.source, revision, (*_SMALL_FILES, adapters.WEIGHTS)), model)
        _require_safetensors_on_hub(model.source, revision)
        fingerprint = content_id([model.source, revision])
    tokenizer, facts = describe(folder, model.source)
    return LockedModel(
        fingerprint=fingerprint,
        source=model.source,
        revision=revision,
        weights=weights,
        tokenizer=store_tokenizer(store, tokenizer, folder),
        **facts,
    )


def store_tokenizer(store: Store, tokenizer: Any, base: Path) -> Files:
    """Store a tokenizer with the settings of any processor of images, without which vLLM serves no such model."""

    def write(folder: Path) -> None:
        tokenizer.save_pretrained(folder)
        for path in base.glob(PROCESSOR_FILES):
            shutil.copyfile(path, folder / path.name)

    return store.put_files("models/files/tokenizer", write)


def _base_of(store: Store, adapter: Path, model: Model) -> LockedModel:
    source, revision = adapters.base_of(adapter, model.source)
    base = lock_model(store, Model(name="base", source=source, revision=revision))
    if base.adapter:
        raise UserError(f"The base of the adapter {model.source} is an adapter too. Merge that one into its own base.")
    return base


def _lock_adapter(store: Store, folder: Path, model: Model) -> LockedModel:
    """Pin an adapter's base model, with the adapter's weights and with its tokenizer if it has one."""
    from rlscale.components.models.loading import describe_tokenizer

    base = _base_of(store, folder, model)
    files = store.put_files(
        "models/files/adapter",
        lambda path: [shutil.copy(folder / name, path) for name in (adapters.CONFIG, adapters.WEIGHTS)],
    )
    own: dict[str, Any] = {}
    if (folder / "tokenizer_config.json").is_file():
        tokenizer, own = describe_tokenizer(folder, model.source, base)
        own["tokenizer"] = store_tokenizer(store, tokenizer, store.open_files(base.tokenizer))
    fingerprint = content_id([base.fingerprint, _files_fingerprint(folder)])
    return base.model_copy(
        update=own | {"fingerprint": fingerprint, "adapter": Adapter(files=files, base_fingerprint=base.fingerprint)}
    )


def _require_safetensors_on_hub(name: str, revision: str) -> None:
    from huggingface_hub import model_info

    try:
        files = model_info(name, revision=revision, timeout=30).siblings or []
    except Exception:
        # Offline, from the cache: loading will tell.
        return
    if not any(Path(file.rfilename).match(_WEIGHT_FILES) for file in files):
        raise UserError(f"The model '{name}' has no safetensors weights. {_PICKLE_FIX}")


def _folder_fingerprint(folder: Path) -> str:
    if not (folder / "config.json").is_file():
        raise UserError(f"{folder} is not a model folder: it has no config.json. Check the path.")
    if not any(folder.glob(_WEIGHT_FILES)):
        raise UserError(f"{folder} has no safetensors weights. {_PICKLE_FIX}")
    return _files_fingerprint(folder)


def _files_fingerprint(folder: Path) -> str:
    weights = adapters.WEIGHTS if adapters.is_adapter(folder) else _WEIGHT_FILES
    patterns = (weights, "*config.json", "*token*", "vocab.*", "merges.txt", "chat_template.*")
    return fingerprint_of(sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}))


class WarmStarted(Record):
    weights: Files
    ledger: Ledger


def warm_start_key(arm: Arm) -> str:
    return f"models/warm-{arm.start_id}.json"


def download(name: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    """Return a folder, named after its commit, with those of a model's files that match the patterns."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        with suppress(LocalEntryNotFoundError):
            folder = snapshot_download(name, revision=revision, allow_patterns=list(patterns), ignore_patterns="*/*")
            if _has_the_weights_asked_for(Path(folder), patterns):
                return Path(folder)
        return _from_main_branch(name, revision, patterns)
    except Exception as error:
        raise UserError(
            f"Cannot get the model '{name}' from the Hugging Face Hub ({first_line(error)}). "
            "Check its name and revision, set HF_TOKEN if it is gated, or give the path of a local folder."
        ) from error


def _has_the_weights_asked_for(folder: Path, patterns: tuple[str, ...]) -> bool:
    """Check a folder, since the library returns whatever is cached when it cannot list a commit's files."""
    wanted = [each for each in patterns if each.endswith(".safetensors")]
    if wanted and (index := folder / "model.safetensors.index.json").is_file():
        wanted = list(set(json.loads(index.read_text())["weight_map"].values()))
    return all(any(folder.glob(each)) for each in wanted)


def _from_main_branch(name: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    """Fetch file by file, for a mirror that lists the files of the main branch but not those of a commit."""
    from huggingface_hub import hf_hub_download, list_repo_files, model_info

    if revision not in (None, "main", model_info(name, timeout=30).sha):
        raise LookupError(f"the files of revision {revision} could not be listed")
    files = [each for each in list_repo_files(name) if "/" not in each]
    paths = [hf_hub_download(name, file, revision=revision) for file in files if any(map(Path(file).match, patterns))]
    return Path(paths[0]).parent
