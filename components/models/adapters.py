"""Starting from a PEFT adapter, which is merged into its base model."""

import json
import shutil
import tempfile
from pathlib import Path

from filelock import FileLock

from rlscale.components.core.errors import UserError, first_line

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MERGE_IT = "Merge it yourself with merge_and_unload, save it with save_pretrained, and use that folder."


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and not any(folder.glob("model*.safetensors"))


def base_of(folder: Path, source: str) -> tuple[str, str | None]:
    """Return the path or hub name of an adapter's base model, and its revision."""
    if not (folder / WEIGHTS).is_file():
        raise UserError(f"The adapter {source} has no {WEIGHTS}. Pickled weights are never loaded: save it again.")
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        name = config["base_model_name_or_path"] or ""
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"The adapter {source} has an unreadable {CONFIG}. Save it again.") from error
    if config.get("num_virtual_tokens"):
        raise UserError(f"The adapter {source} is a learned prompt, which has no weights to merge. Use its base model.")
    nearby = (place / name for place in (folder, folder.parent, Path.cwd()) if name)
    places = [place for place in nearby if (place / "config.json").is_file()]
    if not places and name[:1] in ("", "/", "."):
        raise UserError(
            f"The base model of the adapter {source}, '{name}', is not here. "
            f"Set base_model_name_or_path in its {CONFIG} to the model's folder or hub name."
        )
    return (str(places[0].resolve()), None) if places else (name, config.get("revision"))


def merged_folder(base: Path, adapter: Path, tokenizer: Path, destination: Path) -> Path:
    """Write the merged model once on each machine, whichever rank comes first."""
    with FileLock(destination.with_suffix(".lock")):
        if not destination.exists():
            with tempfile.TemporaryDirectory(dir=destination.parent) as staging:
                _merge(base, adapter, Path(shutil.copytree(tokenizer, Path(staging, "model"))))
                Path(staging, "model").rename(destination)
    return destination


def _merge(base: Path, adapter: Path, folder: Path) -> None:
    import torch
    from peft import PeftConfig, PeftModel
    from safetensors import safe_open
    from transformers import AutoModelForImageTextToText

    from rlscale.components.models.loading import SAFELY, in_wrapper, is_wrapped, read_config, save_whole, text_class

    config = read_config(base)
    # An adapter's names show whether it was trained on the whole model, or on its text part alone.
    with safe_open(adapter / WEIGHTS, "pt") as file:
        is_of_whole = is_wrapped(config) and any(".language_model." in name for name in file.keys())  # noqa: SIM118
    kind = AutoModelForImageTextToText if is_of_whole else text_class(config)
    # In float32: rounding to bfloat16 would lose much of a small change.
    model = kind.from_pretrained(base, config=config, dtype=torch.float32, **SAFELY)
    try:
        with torch.random.fork_rng(devices=[]):
            wrapped = PeftModel(model, PeftConfig.from_pretrained(str(adapter)))
        loaded = wrapped.load_adapter(str(adapter), "default", torch_device="cpu")
        # peft only warns of these, and would leave the base model as it was.
        if stray := [*loaded.missing_keys, *loaded.unexpected_keys]:
            raise ValueError(f"its weights do not match, as with {stray[0]}")
        model = wrapped.merge_and_unload()
    except (ValueError, RuntimeError, TypeError, AttributeError, KeyError, NotImplementedError) as error:
        raise UserError(f"The adapter does not fit its base model ({first_line(error)}). {_MERGE_IT}") from error
    save_whole(model if type(model.config) is type(config) else in_wrapper(model, base), folder)
