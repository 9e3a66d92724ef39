"""Telling when another trainer has finished writing a checkpoint, with all that it needs to resume from it."""

import json
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rlscale.components.core.step_names import step_in_path

_WEIGHTS = re.compile(r"\.(safetensors|pth?|distcp|ckpt)$|(model|optim)[^/]*\.bin$")
_USUAL_NAME = re.compile(r"(^|/)(checkpoint-|global_step_?)\d+$")
# transformers writes the first last of all. verl and DeepSpeed then write the step to one of the others.
_STATE, _VERL_POINTER, _DEEPSPEED_POINTER = "trainer_state.json", "latest_checkpointed_iteration.txt", "latest"
_LARGE_FILE = 100_000
_SECONDS_WITH_NO_SIGN = 120.0


@dataclass
class Saved:
    """What a folder holds of one step."""

    places: set[str] = field(default_factory=set)
    files: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The size and the time of each, by its path in the folder."""

    @property
    def sizes(self) -> dict[str, int]:
        """The files' sizes under names with no numbers, which every checkpoint of a run shares."""
        sizes: Counter[str] = Counter()
        for name, (size, _) in self.files.items():
            sizes[re.sub(r"\d+", "*", name)] += size
        return dict(sizes)


class Saves:
    """Looks at a trainer's folder again and again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.by_step: dict[int, Saved] = {}
        self._pointers: dict[str, int] = {}
        self._changed: dict[int, float] = {}
        self._looked = 0.0

    def look(self) -> None:
        files: dict[str, tuple[int, int]] = {}
        folders = []
        for parent, inner, names in os.walk(self._folder):
            inner[:] = [name for name in inner if not name.startswith(".")]
            above = Path(parent).relative_to(self._folder)
            folders += [(above / name).as_posix() for name in inner]
            for name in names:
                with suppress(OSError):
                    stat = Path(parent, name).stat()
                    files[(above / name).as_posix()] = stat.st_size, stat.st_mtime_ns
        named = {path: found for path in [*folders, *files] if (found := step_in_path(path)) and found.step}
        # Logs and samples are named by their step too.
        runs = {each.run for path, each in named.items() if _WEIGHTS.search(path) or _USUAL_NAME.search(each.place)}
        by_step: dict[int, Saved] = defaultdict(Saved)
        for path, each in named.items():
            if each.run in runs:
                by_step[each.step].places.add(each.place)
                if path in files:
                    by_step[each.step].files[path] = files[path]
        self._looked = time.monotonic()
        self._changed |= {step: self._looked for step, saved in by_step.items() if saved != self.by_step.get(step)}
        self.by_step = dict(sorted(by_step.items()))
        pointers = (path for path in files if Path(path).name in (_VERL_POINTER, _DEEPSPEED_POINTER))
        self._pointers = {path: step for path in pointers if (step := self._number_in(path)) is not None}

    def is_whole(self, step: int, sizes_before: Mapping[str, int], *, has_ended_well: bool = False) -> bool:
        """Judge a checkpoint by the trainer's own sign, by what follows it, or by the files of the one before."""
        saved, quiet = self.by_step[step], self._looked - self._changed[step]
        if not (quiet and any(map(_WEIGHTS.search, saved.files))):
            return False
        # PyTorch's sharded format ends with this file.
        if any(
            name.endswith(".distcp") and str(Path(name).with_name(".metadata")) not in saved.files
            for name in saved.files
        ):
            return False
        if any(pointed < step for pointed in self._pointers.values()):
            return False
        if has_ended_well or step < max(self.by_step) or quiet > _SECONDS_WITH_NO_SIGN:
            return True
        if sizes_before:
            now = saved.sizes
            least = {name: size * (0.999 if size > _LARGE_FILE else 0.5) for name, size in sizes_before.items()}
            if any(now.get(name, -1) < size for name, size in least.items()):
                return False
        if states := [name for name in saved.files if Path(name).name == _STATE]:
            return self._is_json(states[0])
        return bool(sizes_before) or any(Path(path).name == _VERL_POINTER for path in self._pointers)

    def set_aside(self, step: int, destination: Path) -> None:
        """Move a half-written checkpoint out of the folder, since the trainer would try to resume from it."""
        if step in self._pointers.values():
            return
        for place in self.by_step.pop(step).places:
            (destination / place).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                (self._folder / place).rename(destination / place)

    def rewritten(self, before: Mapping[int, Saved], resumed_step: int) -> int | None:
        """Return a step that has been saved again, below the one that the trainer should have resumed from."""
        for step, saved in self.by_step.items():
            known = before[step].files if step in before else {}
            weights = (name for name in saved.files if _WEIGHTS.search(name))
            if step < resumed_step and any(known.get(name) != saved.files[name] for name in weights):
                return step
        return None

    def _number_in(self, path: str) -> int | None:
        """Read the step that a file points to. One that is being written is empty, and so points to none yet."""
        with suppress(OSError):
            text = (self._folder / path).read_bytes()[:100].strip()
            numbers = re.findall(rb"\d+", text or b"0")
            return int(numbers[-1]) if numbers else None
        return 0

    def _is_json(self, path: str) -> bool:
        try:
            json.loads((self._folder / path).read_bytes())
        except (OSError, ValueError):
            return False
        return True
