"""Every analysis, for each model and recipe of a study."""

from collections.abc import Iterator

from rlscale.components.core.errors import UserError
from rlscale.components.core.ledger import UNIT_NAMES
from rlscale.components.core.settings.spending import Prices
from rlscale.components.results.analyses.cost import (
    Mix,
    TargetPlan,
    cheapest,
    cost,
    forecast_mix,
    measured_mixes,
    voting_mixes,
)
from rlscale.components.results.analyses.evidence import Evidence
from rlscale.components.results.analyses.hacking import format_gain, hacking, in_all_environments
from rlscale.components.results.analyses.health import health, health_in_logs
from rlscale.components.results.analyses.samples import ability, narrowing, sampling, vote_against_rl
from rlscale.components.results.analyses.section import (
    Analyses,
    Section,
    estimate,
    lacking,
    resample,
    signed,
    surely_positive,
)
from rlscale.components.results.analyses.thinking import more_turns, split_gain, thinking
from rlscale.components.results.analyses.transfer import transfer
from rlscale.components.storage.manifest import Manifest
from rlscale.components.storage.store import Store

_NO_BUDGETS = "Set `probes.budgets` to some limits on thinking, in tokens, and run again."
_NO_TURNS = "Set `probes.turns` to some lower limits on turns, such as [1, 2, 4], and run again."
_NO_SPLIT = "An agent that is cut off cannot be made to answer, so its gain is not split between RL and length."
_NO_SAMPLES = "Set `probes.samples` to many samples for each problem, such as 64, and run again."


def _groups(store: Store, manifest: Manifest) -> Iterator[tuple[str, Evidence]]:
    for name, arms in manifest.seeds().items():
        if (evidence := Evidence(store, manifest.study, arms)).has_curve:
            yield name, evidence


def run_analyses(store: Store, manifest: Manifest) -> list[Analyses]:
    return [
        Analyses(name=name, seeds=len(each.arms), sections=_sections(each)) for name, each in _groups(store, manifest)
    ]


def _sections(evidence: Evidence) -> dict[str, Section]:
    arm, compute, budgets, samples = evidence.arms[0], evidence.compute, evidence.budgets(), evidence.samples()
    unit, text_loss = UNIT_NAMES[evidence.unit], evidence.text_loss()
    suites = {suite.name: evidence.scores(suite) for suite in evidence.suites}
    scores, untrained = suites[arm.suites[0].name], [suite.name for suite in evidence.untrained_suites()]
    no_transfer = lacking(
        "Add a suite with `data` of harder problems or another domain, and set `probes.text` to measure forgetting."
    )
    turns = {}
    if agent := arm.suites[0].agent:
        by_turns = evidence.by_turns()
        turns["turns"] = more_turns(by_turns, agent.max_turns) if by_turns else lacking(_NO_TURNS)
    sections = {
        "thinking": thinking(budgets) if budgets else lacking(_NO_BUDGETS),
        **turns,
        "sampling": sampling(samples) if samples else lacking(_NO_SAMPLES),
        "split": split_gain(budgets, compute[1:], scores[:, 1:], evidence.diagnosed.ceiling, unit)
        if budgets and not agent
        else lacking(_NO_SPLIT if agent else _NO_BUDGETS),
        "cost": cost(compute, evidence.serving_flops(), evidence.pretraining_flops(), unit),
        "ability": ability(samples, arm.suites[0].chance) if samples else lacking(_NO_SAMPLES),
        "transfer": transfer(compute, suites, untrained, text_loss, unit)
        if untrained or text_loss is not None
        else no_transfer,
        "hacking": _hacking(evidence),
        "health": _health(evidence),
    }
    if samples and samples.votes is not None:
        sections["split"].answer += f" {vote_against_rl(samples, evidence.query_flops)}"
    if narrowed := narrowing(samples or evidence.first_and_last_samples()):
        sections["ability"].warnings.append(narrowed)
    return sections


def _health(evidence: Evidence) -> Section:
    arm, setbacks = evidence.arms[0], evidence.setbacks()
    if signals := evidence.logged_signals():
        return health_in_logs(signals, setbacks)
    return health(evidence.steps(), setbacks, is_corrected=arm.recipe.corrects_for_sampler)


def _hacking(evidence: Evidence) -> Section:
    section = in_all_environments({name: _hacking_in(evidence, name) for name in evidence.trained_environments})
    main = evidence.suites[0]
    scores, answered = evidence.scores(main), evidence.per_problem(main, lambda each: each.answered)
    if answered.any():
        sentence, figures = format_gain(scores, answered)
        if len(evidence.suites) > 1:
            sentence = f"On {main.name}, {sentence[0].lower()}{sentence[1:]}"
        section.answer, section.figures = f"{section.answer} {sentence}", section.figures | figures
    if evidence.arms[0].recipe.reward == "random":
        gain = resample(scores[:, -1] - scores[:, 0])
        section.figures["control_gain"] = estimate(gain)
        section.answer += f" This is a control with random rewards: its score changed by {signed(estimate(gain))}."
        if surely_positive(gain):
            section.warnings.append(
                "Random rewards raised the score. If more seeds agree, not all of the other arms' gain is from their "
                "rewards."
            )
    return section


def _hacking_in(evidence: Evidence, environment: str) -> Section:
    if (suite := evidence.suite_of(environment)) is None:
        return lacking("Give the environment a `strict_verifier`, and a suite with no `verifier` of its own.")
    if suite.strict and suite.strict[1] != suite.verifier_id:
        return hacking(evidence.compute, evidence.two_verifiers(suite), UNIT_NAMES[evidence.unit])
    if not suite.strict and suite not in evidence.arms[0].suites:
        return lacking("Run the study again, so that the `strict_verifier` grades the stored samples.")
    return lacking("Set the environment's `strict_verifier` to one that is harder to fool, and run again.")


def plan_for_target(store: Store, manifest: Manifest, prices: Prices, target: float, queries: float) -> TargetPlan:
    mixes: list[Mix] = []
    reasons = []
    groups = list(_groups(store, manifest))
    if not groups:
        raise UserError("A target is planned from a study's results, and this one has none yet. Run it first.")
    for name, evidence in groups:
        natural, probed = evidence.without_budgets(), evidence.budgets()
        budgets = filter(None, (natural, probed))
        found = [mix for each in budgets for mix in measured_mixes(name, each, evidence.query_flops, target)]
        query_flops = evidence.query_flops(natural.tokens[-1, 0])
        beyond = None if found else forecast_mix(name, evidence.diagnosed, query_flops, target)
        mixes += [beyond] if isinstance(beyond, Mix) else found
        if (samples := evidence.samples()) and samples.votes is not None:
            mixes += voting_mixes(name, samples, evidence.query_flops, target)
        reasons += [beyond] if isinstance(beyond, str) else []
    # Every recipe of a model starts from the same base.
    named = (
        mix if mix.rl_flops else mix.model_copy(update={"name": f"{mix.name.partition('/')[0]}/base"}) for mix in mixes
    )
    mixes = list({(mix.name, mix.rl_flops, mix.thinking_budget, mix.votes): mix for mix in named}.values())
    plan = cheapest(mixes, target, queries, prices, reasons)
    if not manifest.study.probes.budgets:
        plan.warnings.append(f"Only unlimited thinking was considered. {_NO_BUDGETS}")
    if not manifest.study.probes.samples:
        plan.warnings.append(f"Voting over samples was not considered, and may be cheaper. {_NO_SAMPLES}")
    return plan
