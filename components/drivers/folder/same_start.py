"""Checking that another trainer's run started from the study's model, and was prompted as the study prompts."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePosixPath

import numpy as np

from rlscale.components.core.arm import Arm
from rlscale.components.core.errors import UserError
from rlscale.components.core.settings.schema import Study
from rlscale.components.models.chat_template import ChatSettings, render
from rlscale.components.models.external.finding import Found, read_header, read_json
from rlscale.components.models.locking import base_folder, load_tokenizer
from rlscale.components.scaling.estimate import Floats
from rlscale.components.storage.store import Store
from rlscale.components.storage.trainer_folder import TrainerFolder

_SIZES = {"layers": ("num_hidden_layers", "n_layer"), "width": ("hidden_size", "n_embd"), "vocabulary": ("vocab_size",)}
_TEMPLATE = "chat_template.jinja"
_SAMPLE_BYTES = 8_000_000
_LEAST_LIKENESS = 0.1
# Rounding to bfloat16 moves weights by up to 0.4%.
_ROUNDING = 0.01
# A learning rate that decays as a cosine moves a run at most 5 times as far in its first half as in its second.
_MOST_EARLY_MOVEMENT = 20


def require_same_kind(folder: TrainerFolder, found: Found, like: Arm, *, is_stated: bool) -> None:
    """Refuse a checkpoint whose config names another model, or other sizes."""
    where, source = f"{folder.address}/{found.place}", like.model.source
    if found.is_adapter:
        base = str(found.config.get("base_model_name_or_path") or "")
        # A hub name may stand as a path in the hub's cache, or as a local copy.
        if base and not is_stated and source.rpartition("/")[2].casefold() not in re.split("/|--", base.casefold()):
            raise UserError(
                f"The adapter in {where} was trained on '{base}', and the study's model is '{source}'. Set the "
                f"study's model to that one or, if they are the same, add --model {like.model_name}."
            )
        if found.config.get("lora_alpha") == 0:
            raise UserError(f"The adapter in {where} has a lora_alpha of 0, so it would change nothing. Correct that.")
        return
    config = found.config.get("text_config") or found.config
    for size, keys in _SIZES.items():
        theirs, ours = next((config[key] for key in keys if key in config), None), getattr(like.model, size)
        if theirs not in (None, ours):
            raise UserError(
                f"{where} is not a checkpoint of '{source}': its {size} is {theirs}, not {ours}. "
                "Set the study's model to the one that the run started from."
            )


def require_same_start(store: Store, study: Study, like: Arm, folder: TrainerFolder, whole: Sequence[Found]) -> None:
    """Refuse a run whose weights or chat template show another start, such as the instruct model for the base one."""
    if not whole:
        return
    where, source = f"{folder.address}/{whole[0].place}", like.model.source
    # The trainer may delete a checkpoint at any time.
    with suppress(FileNotFoundError):
        if _has_other_weights(store, like, folder, whole[0], whole[-1]):
            raise UserError(
                f"The weights in {where} are too far from those of '{source}' to have been trained from them. Set the "
                f"study's model to the one that the run started from or, if it is, add --model {like.model_name}."
            )
        if _has_other_template(store, study, like, folder, whole[0]):
            raise UserError(
                f"{where} was saved with another chat template than that of '{source}', so it would be scored on "
                "prompts unlike those that it was trained on. Set the study's model to the one that the run started "
                f"from, with that template or, to use the study's prompts all the same, add --model {like.model_name}."
            )


def _has_other_weights(store: Store, like: Arm, folder: TrainerFolder, first: Found, last: Found) -> bool:
    """Say whether weights are unrelated to the model's, or far further from them than the run has moved since."""
    if first.is_adapter:
        return False
    ours = _sample(folder, first)
    base = _same_of_base(store, like, ours)
    if not base:
        return False
    start, early = (np.concatenate([each[name] for name in base]) for each in (base, ours))
    size = np.linalg.norm(start)
    if start @ early < _LEAST_LIKENESS * size * np.linalg.norm(early):
        return True
    later = _sample(folder, last)
    if last.step < 2 * first.step or any(len(later.get(name, ())) != len(base[name]) for name in base):
        return False
    moved = np.linalg.norm(np.concatenate([later[name] for name in base]) - early)
    return bool(moved and np.linalg.norm(early - start) > max(_ROUNDING * size, _MOST_EARLY_MOVEMENT * moved))


def _sample(folder: TrainerFolder, found: Found) -> dict[str, Floats]:
    """Read the matrices with which a checkpoint's first file begins, by name. The last may be cut short."""
    import torch

    kinds = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
    path = min(path for path in found.files.values() if path.endswith(".safetensors"))
    start, entries = read_header(folder, path)
    numbers, sample = folder.read(path, start + _SAMPLE_BYTES)[start:], {}
    for name, entry in entries.items():
        part = bytearray(numbers[slice(*entry["data_offsets"])])
        if part and len(entry["shape"]) == 2 and entry["dtype"] in kinds:
            sample[name] = torch.frombuffer(part, dtype=kinds[entry["dtype"]]).double().numpy()
    return sample


def _same_of_base(store: Store, like: Arm, sample: dict[str, Floats]) -> dict[str, Floats]:
    """Read the same numbers from the study's model, for the names that it has too."""
    from safetensors import safe_open

    same = {}
    for path in sorted(base_folder(store, like.model).glob("model*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in sorted(sample.keys() & file.keys()):
                same[name] = file.get_tensor(name).flatten()[: len(sample[name])].double().numpy()
    return {name: numbers for name, numbers in same.items() if len(numbers) == len(sample[name])}


def _has_other_template(store: Store, study: Study, like: Arm, folder: TrainerFolder, found: Found) -> bool:
    """Compare the prompts that the templates write, since trainers also save ones that differ only in later turns."""
    [model] = (each for each in study.models if each.name == like.model_name)
    if model.template == "plain" or not (theirs := _saved_template(folder, found)):
        return False
    if not like.model.has_chat_template:
        return True
    tokenizer = load_tokenizer(store, like.model)
    system = study.environment_of(study.suites[0]).system
    chat = [{"role": "user", "content": "Hello"}]
    if system:
        chat.insert(0, {"role": "system", "content": system})
    settings = ChatSettings(model.template_arguments, model.template_date)
    ours = render(tokenizer, [chat], settings)
    tokenizer.chat_template = theirs
    return render(tokenizer, [chat], settings) != ours


def _saved_template(folder: TrainerFolder, found: Found) -> str | None:
    weights = PurePosixPath(next(iter(found.files.values())))
    if (name := str(weights.with_name(_TEMPLATE))) in folder.files:
        return folder.read(name, folder.files[name].size).decode(errors="replace")
    if (name := str(weights.with_name("tokenizer_config.json"))) not in folder.files:
        return None
    template = read_json(folder, name).get("chat_template")
    return template if isinstance(template, str) else None
