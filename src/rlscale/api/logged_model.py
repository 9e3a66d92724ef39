"""What MLflow calls to load a logged model. Every such model names this module, so it must stay where it is."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoTokenizer

from rlscale.components.core.errors import UserError
from rlscale.components.core.problem import Problem
from rlscale.components.drivers.registry import driver_of
from rlscale.components.environments.prompts import Prompting
from rlscale.components.models.chat_template import chat_settings, template_facts
from rlscale.components.models.loading import read_config, text_class
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.store import preview, store_at
from rlscale.components.study.export import (
    ADDRESS_FORMAT,
    EXCERPT_FOLDER,
    EXCERPT_IS_WHOLE,
    CheckpointAddress,
    manifest_with,
    write_checkpoint,
)


class GreedyModel:
    """Answers each message with the likeliest tokens, in the chat template that the model was trained in."""

    def __init__(self, address: CheckpointAddress) -> None:
        store = store_at(address.store)
        line = ArmHistory(store, address.branch or address.arm).checkpoints()
        found = [each for each in line if (each.step, each.weights_id) == (address.step, address.weights)]
        if not found:
            raise UserError(
                f"This model's weights are step {address.step} of the arm {address.arm}, and the store at "
                f"{address.store} does not hold them. Load it where that store can be read. If the store has moved, "
                "`rlscale sync` logs the model again."
            )
        manifest = manifest_with(store, address.arm)
        arm = manifest.arm(address.arm)
        [settings] = [each for each in manifest.study.models if each.name == arm.model_name]
        # A preview, so that the right to read the store is enough.
        with preview(store) as readable:
            chat = chat_settings(settings, arm.model, template_facts(readable, arm.model))
        environment = manifest.study.environment_of(manifest.study.suites[0])
        self._prompting = Prompting(chat, "{question}", environment.system, max_tokens=None)
        self._end_tokens, self._limit = arm.model.end_tokens, arm.suites[0].max_new_tokens
        # Weights are mapped from their files, so these stay for as long as the model does.
        self._folder = TemporaryDirectory(prefix="rlscale-model-")
        write_checkpoint(driver_of(store, manifest.study, arm), found[0], Path(self._folder.name))
        self._tokenizer = AutoTokenizer.from_pretrained(self._folder.name, trust_remote_code=False)
        kind = text_class(read_config(Path(self._folder.name)))
        self._model = kind.from_pretrained(self._folder.name, trust_remote_code=False, use_safetensors=True)
        self._model.to("cuda" if torch.cuda.is_available() else "cpu")

    def get_raw_model(self) -> Any:
        return self._model

    def predict(self, messages: Any, params: dict[str, Any] | None = None) -> list[str]:
        """Answer each of a user's messages, which MLflow passes as a table of one column."""
        limit = (params or {}).get("max_new_tokens", self._limit)
        return [self._answer(message, limit) for message in messages.iloc[:, 0]]

    def _answer(self, message: str, limit: int) -> str:
        [text] = self._prompting.texts(
            self._tokenizer, [self._prompting.messages(Problem(question=message, answer=""))]
        )
        prompt = self._tokenizer(text, add_special_tokens=not self._prompting.chat, return_tensors="pt").input_ids
        [tokens] = self._model.generate(
            prompt.to(self._model.device),
            attention_mask=torch.ones_like(prompt, device=self._model.device),
            do_sample=False,
            max_new_tokens=limit,
            eos_token_id=self._end_tokens,
            pad_token_id=next(iter(self._end_tokens), 0),
        )
        return str(self._tokenizer.decode(tokens[prompt.shape[1] :], skip_special_tokens=True))


def _load_pyfunc(path: str) -> GreedyModel:
    written = json.loads(Path(path).read_text())
    if written["format"] > ADDRESS_FORMAT:
        raise UserError(
            f"This model has format {written['format']}, and this rlscale reads up to {ADDRESS_FORMAT}. "
            "Upgrade rlscale."
        )
    address = CheckpointAddress.model_validate(written)
    if Path(path).with_name(EXCERPT_IS_WHOLE).exists():
        address.store = str(Path(path).resolve().with_name(EXCERPT_FOLDER))
    return GreedyModel(address)
