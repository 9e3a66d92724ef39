"""Two defaults that depend on the recipe. An arm that was stored under the former ones goes on with those."""

from functools import cached_property

from rlscale.components.core.arm import Arm
from rlscale.components.core.hashing import content_id
from rlscale.components.core.settings.schema import Suite
from rlscale.components.storage.manifest import MANIFEST_KEY, Manifest, stored_arms
from rlscale.components.storage.store import Store

# verl's cap for truncated importance sampling.
_IMPORTANCE_CAP = 2.0


class Defaults:
    def __init__(self, store: Store) -> None:
        self._store = store

    def with_importance_cap(self, arm: Arm) -> Arm:
        """Give an arm a cap if it needs one, unless it repeats or branches from a stored arm that has none."""
        if not _lacks_correction(arm) or _without_seed_or_stages(arm) in self._uncorrected:
            return arm
        return arm.model_copy(update={"recipe": arm.recipe.model_copy(update={"importance_cap": _IMPORTANCE_CAP})})

    def answer_limit(self, arm: Arm, suite: Suite) -> int:
        """Return the limit on length with which a suite scores every checkpoint of an arm."""
        if suite.max_new_tokens:
            return suite.max_new_tokens
        first, longest = arm.recipe.max_new_tokens, arm.recipe.longest_answer
        # Another limit would put the stored scores and forecasts out of sight, and some cannot be made again.
        if first < longest and (_without_seed(arm), suite.name) in self._short_suites:
            return first
        return longest

    @cached_property
    def _stored(self) -> list[Manifest]:
        manifests = [entry.manifest for entry in stored_arms(self._store).values()]
        if last_run := self._store.find(MANIFEST_KEY, Manifest):
            manifests.append(last_run)
        return manifests

    @cached_property
    def _uncorrected(self) -> set[str]:
        return {_without_seed_or_stages(arm) for each in self._stored for arm in each.arms if _lacks_correction(arm)}

    @cached_property
    def _short_suites(self) -> set[tuple[str, str]]:
        return {
            (_without_seed(arm), settings.name)
            for manifest in self._stored
            for arm in manifest.arms
            for suite, settings in zip(arm.suites, manifest.study.suites, strict=True)
            if settings.max_new_tokens is None and suite.max_new_tokens < arm.recipe.longest_answer
        }


def _lacks_correction(arm: Arm) -> bool:
    # The sampler is no part of an arm's identity, so bfloat16 counts whichever it is.
    sampler_differs = arm.recipe.staleness > 0 or arm.precision == "bfloat16"
    return sampler_differs and arm.recipe.importance_cap is None and not arm.recipe.corrects_for_sampler


def _without_seed(arm: Arm) -> str:
    return content_id(arm.identity() | {"seed": None})


def _without_seed_or_stages(arm: Arm) -> str:
    return _without_seed(arm.model_copy(update={"recipe": arm.recipe.after([])}))
