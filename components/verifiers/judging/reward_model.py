"""Scoring with a reward model on this machine: a sequence classifier with one label, as in TRL."""

import math
from pathlib import Path

from rlscale.components.core.chats import GuardedEncoder
from rlscale.components.core.errors import UserError, first_line
from rlscale.components.core.hashing import content_id
from rlscale.components.core.records import Record
from rlscale.components.core.settings.grading import Judge
from rlscale.components.storage.store import Store
from rlscale.components.system.fingerprints import fingerprint_of
from rlscale.components.verifiers.judging.judged import Case, Ruling


class LockedCommit(Record):
    revision: str


def reward_model_version(store: Store, settings: Judge) -> str:
    """Return a folder's fingerprint, or the commit on the hub that the store's first run found."""
    source = str(settings.reward_model)
    if source.startswith("/"):
        if not (folder := Path(source)).joinpath("config.json").is_file():
            raise UserError(f"{source} is not a model folder: it has no config.json. Check reward_model.")
        kinds = (".safetensors", ".json", ".jinja", ".txt", ".model")
        return fingerprint_of(sorted(path for path in folder.iterdir() if path.suffix in kinds))

    def look_up() -> LockedCommit:
        from huggingface_hub import hf_hub_download

        try:
            config = hf_hub_download(source, "config.json", revision=settings.revision)
        except Exception as error:
            raise _cannot_load(source, error) from error
        return LockedCommit(revision=Path(config).parent.name)

    key = f"revisions/{content_id(['reward model', source, settings.revision])}.json"
    return store.get_or_create(key, LockedCommit, look_up).revision


class RewardModel:
    def __init__(self, store: Store, settings: Judge) -> None:
        import torch
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        source = str(settings.reward_model)
        revision = None if source.startswith("/") else reward_model_version(store, settings)
        options = {"revision": revision, "trust_remote_code": False}
        dtype = torch.float32 if settings.device == "cpu" else "auto"
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(source, **options)
            model, loaded = AutoModelForSequenceClassification.from_pretrained(
                source, use_safetensors=True, dtype=dtype, output_loading_info=True, **options
            )
            self._model = model.to(settings.device).eval()
        except Exception as error:
            raise _cannot_load(source, error) from error
        # transformers gives a model without a scoring head a random one.
        if model.config.num_labels != 1 or loaded["missing_keys"]:
            raise UserError(f"{source} is no reward model: it has no trained head with one label. Choose another.")
        self._encoder = GuardedEncoder(self._tokenizer)
        limits = (getattr(model.config, "max_position_embeddings", None), self._tokenizer.model_max_length)
        self._context = min(filter(None, limits))

    def inputs(self, case: Case) -> list[dict[str, str]]:
        return [
            *case.history,
            {"role": "user", "content": case.question},
            {"role": "assistant", "content": case.answer},
        ]

    def rule(self, case: Case) -> Ruling:
        """Score one sample alone, so that its reward does not depend on the padding of a batch."""
        import torch

        features = self._features(self.inputs(case))
        if (length := len(features["input_ids"])) > self._context:
            return Ruling(
                None, f"a sample has {length:,} tokens, and the reward model reads {self._context:,}", calls=0
            )
        with torch.no_grad():
            tensors = {name: torch.tensor([each], device=self._model.device) for name, each in features.items()}
            score = self._model(**tensors).logits[0, 0].item()
        if not math.isfinite(score):
            return Ruling(None, "the reward model's score is not finite", input_tokens=length)
        return Ruling(score, input_tokens=length)

    def close(self) -> None:
        """Do nothing, since the model goes when this object does."""

    def _features(self, messages: list[dict[str, str]]) -> dict[str, list[int]]:
        if not self._tokenizer.chat_template:
            *asked, answer = (message["content"] for message in messages)
            # In lists, or an empty answer would be taken for no second text at all.
            pair = self._tokenizer(["\n\n".join(asked)], [answer], split_special_tokens=True)
            return {name: rows[0] for name, rows in pair.items()}
        guarded = [message | {"content": self._encoder.guard(message["content"])} for message in messages]
        return {"input_ids": self._encoder.encode(self._tokenizer.apply_chat_template(guarded, tokenize=False))}


def _cannot_load(source: str, error: Exception) -> UserError:
    return UserError(
        f"Cannot load the reward model {source} ({first_line(error)}). "
        "Check its name and revision, and that it has safetensors weights and needs no code of its own."
    )
