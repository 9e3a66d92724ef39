"""What each model will be shown, and where its samples will stop."""

from pydantic import BaseModel

from rlscale.components.core.settings.template import placeholders
from rlscale.components.data.problem_sets import ProblemTable
from rlscale.components.environments.pools import Pool
from rlscale.components.models.locking import load_tokenizer
from rlscale.components.storage.store import Store
from rlscale.components.study.manifest import Manifest

_PROMPTS = 3


class Preview(BaseModel):
    model: str
    prompts: dict[str, list[str]]
    """Each environment's first prompts, decoded from the very tokens that the model reads."""
    end_tokens: dict[int, str]


def previews(store: Store, manifest: Manifest) -> list[Preview]:
    found = []
    for name, arm in {arm.model_name: arm for arm in manifest.arms}.items():
        tokenizer = load_tokenizer(store, arm.model)
        tables = {each.name: ProblemTable(store, each.problems) for each in arm.environments}
        prompts = {
            environment: [
                tokenizer.decode(table.prompt(row), clean_up_tokenization_spaces=False)
                for row in range(min(_PROMPTS, len(table)))
            ]
            for environment, table in tables.items()
        }
        found.append(
            Preview(
                model=name,
                prompts=prompts,
                end_tokens={each: tokenizer.decode([each]) for each in arm.model.end_tokens},
            )
        )
    return found


def unfilled_placeholders(pools: list[Pool]) -> list[str]:
    return [
        f"The prompt of '{pool.name}' shows {{{name}}} as it is written: that is the gold, or no column. "
        f"To show a column's text, even the gold's, write {{row.{name}}}."
        for pool in pools
        if pool.reading
        for name in placeholders(pool.environment.prompt)
        if name not in ("question", *pool.reading.in_prompt)
    ]


def short_suites(manifest: Manifest) -> list[str]:
    """Warn where a stage trains on longer answers than a suite lets a checkpoint give."""
    warnings = (
        f"A stage raises max_new_tokens to {longest:,}, but suite '{suite.name}' keeps its {suite.max_new_tokens:,} "
        "for every checkpoint, so it may hide the gain. Set suites.max_new_tokens."
        for arm in manifest.arms
        if (longest := max((stage.max_new_tokens or 0 for stage in arm.recipe.stages), default=0))
        for suite, settings in zip(arm.suites, manifest.study.suites, strict=True)
        if longest > suite.max_new_tokens and settings.max_new_tokens is None
    )
    return list(dict.fromkeys(warnings))
