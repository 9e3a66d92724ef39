"""Preparing a study's probes, finding those still to do, and pricing them."""

import re
from pathlib import Path

import pyarrow

from rlscale.components.core.arm import ArmProbes, SuiteProblems
from rlscale.components.core.errors import UserError
from rlscale.components.core.hashing import content_id
from rlscale.components.core.problem import Problem
from rlscale.components.core.records import ProblemSet
from rlscale.components.core.settings.schema import Probes
from rlscale.components.core.text_files import read_text
from rlscale.components.data.problem_sets import DropTally, ProblemTable, save_problems
from rlscale.components.storage.store import Store

_MOST_TEXT_BYTES = 20_000_000
_PASSAGE_CHARACTERS = 2000


def prepare_probes(store: Store, settings: Probes, main: SuiteProblems) -> ArmProbes:
    suite = None
    budgets = sorted(set(settings.budgets or []))
    if budgets and budgets[-1] >= main.max_new_tokens:
        raise UserError(
            f"A thinking budget of {budgets[-1]} is not below the main suite's max_new_tokens, {main.max_new_tokens}. "
            "Lower it; the sample with no limit is always included."
        )
    if settings.samples or budgets:
        samples = max(settings.samples or 0, settings.budget_samples * bool(budgets))
        update = {
            "name": "probe",
            "samples": samples,
            "problems": _first(store, main.problems, settings.problems),
            "strict": None,
        }
        # Greedy samples would all be the same.
        suite = main.model_copy(update=update | {"temperature": main.temperature or 1.0})
    options = settings.model_dump(include={"budget_samples", "force", "answer_tokens"})
    return ArmProbes(suite=suite, budgets=budgets, text=_text(store, settings.text, main), **options)


def _first(store: Store, problems: ProblemSet, count: int | None) -> ProblemSet:
    if count is None or count >= problems.count:
        return problems

    def make() -> ProblemSet:
        table = ProblemTable(store, problems)
        prompts = pyarrow.chunked_array([[table.prompt(row) for row in range(count)]], pyarrow.list_(pyarrow.int32()))
        return save_problems(store, table.problems()[:count], DropTally(), prompts)

    return store.get_or_create(f"data/first-{content_id([problems.fingerprint, count])}.json", ProblemSet, make)


def _text(store: Store, source: str | None, main: SuiteProblems) -> ProblemSet | None:
    if source is None:
        return None
    if source == "traces":
        if not ProblemTable(store, main.problems).rows_with_traces():
            raise UserError("probes.text is traces, but the main suite has no worked traces. Name a text file instead.")
        return main.problems
    # Spaces that nobody can see would count as surprising tokens.
    lines = read_text(Path(source), _MOST_TEXT_BYTES).replace("\N{NO-BREAK SPACE}", " ").split("\n")
    paragraphs = (each.strip() for each in re.split(r"\n{2,}", "\n".join(line.rstrip() for line in lines)))
    passages = [
        each[start : start + _PASSAGE_CHARACTERS]
        for each in paragraphs
        for start in range(0, len(each), _PASSAGE_CHARACTERS)
    ]
    if not any(len(passage.split()) > 2 for passage in passages):
        raise UserError(f"{source} has no passage of more than two words. Give probes.text some running text.")
    problems = [Problem("", "", trace=passage) for passage in passages]
    return store.get_or_create(
        f"data/text-{content_id(passages)}.json", ProblemSet, lambda: save_problems(store, problems, DropTally())
    )
