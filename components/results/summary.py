"""What a study has found and what to do next, in the few sentences that every view of it opens with."""

import math

from rlscale.components.core.ledger import UNIT_NAMES
from rlscale.components.core.settings.command import names_in
from rlscale.components.core.settings.schema import Study
from rlscale.components.core.units import compact, count_of
from rlscale.components.results.request import UNITS_OF_TIERS
from rlscale.components.results.study_result import ArmResult, NextTier, StudyResult
from rlscale.components.scaling.advice import Advice
from rlscale.components.scaling.estimate import Estimate, interpolate, percent
from rlscale.components.scaling.forecast import UNTESTED
from rlscale.components.scaling.grids import best_values

_EXPORT = "`rlscale export STUDY FOLDER --step best` writes the best checkpoint."


def study_answer(result: StudyResult) -> str:
    """Say which arm is best, how far it has come, and what it should reach."""
    if not (best := result.best_arm):
        return "No trained checkpoint has a score yet."
    course = best.answer
    if best.outlook:
        first, last = best.curve[0], best.curve[-1]
        ceiling = f" Its trend levels off at {best.ceiling}." if best.ceiling else ""
        course = (
            f"The score rose from {first.score:.3f} to {last.score:.3f} in {count_of(last.step, 'step')}. "
            f"With ten times the compute, expect {best.outlook[-1].spelt_out()}.{ceiling}"
        )
    analyses = [group for group in result.analyses if group.name == best.name_without_seed]
    narrowed = [warning for group in analyses for warning in group.sections["ability"].warnings]
    sentences = [course, *narrowed, _best_checkpoint(best)]
    if len(result.arms) > 1:
        so_far = "" if _has_ended(result) else " so far"
        sentences = [f"The best arm{so_far} is {best.name}.", *sentences, _chance_of_leading(result, best)]
        sentences.append(best_values(result.settings))
    return " ".join(filter(None, sentences))


def _best_checkpoint(arm: ArmResult) -> str | None:
    """Name the best checkpoint, unless it is the last one, whose score the answer has given."""
    best = arm.best_checkpoint
    if best is None or (best.arm, best.step) == (arm.name, arm.curve[-1].step):
        return None
    place = f"step {best.step}" if best.arm == arm.name else f"step {best.step} of {best.arm}"
    return f"The best checkpoint is {place}, at {best.score:.3f}."


def next_step(result: StudyResult, study: Study) -> str:
    """Say what to do next, and what it would cost."""
    best, ahead = result.best_arm, result.spending.next_tier
    if result.spending.is_exhausted and best is None:
        return _raise_budget(result)
    if best is None:
        return _finish(result) if not _has_ended(result) else "Every arm has stopped. Mend the cause that it names."
    if any(g.name == best.name_without_seed and g.sections["hacking"].verdict == "yes" for g in result.analyses):
        return "Make the verifier stricter before you pay for more training, since the model is exploiting it."
    if not best.is_trained_here:
        return _for_another_trainer(best, result.advice)
    left = result.spending.left or 0.0
    if study.budget and ahead and ahead.is_in_study and ahead.cost.in_unit(study.budget.unit) > left:
        return f"{_raise_budget(result)} {_offer(ahead, study)}"
    if result.spending.is_exhausted:
        return _raise_budget(result)
    if result.spending.to_finish or not _has_ended(result):
        return _finish(result, f" {_offer(ahead, study)}" if ahead and ahead.is_in_study else "", study)
    if best.status == "stopped" or best.has_fallen:
        return f"Do not train this recipe further as it is. Try a lower learning rate. {_EXPORT}"
    if ahead is None and any("last_step" in names_in(each.command or []) for each in study.recipes):
        return f"{_EXPORT} A further tier would change {{last_step}}, and so start each arm that is told it again."
    if ahead is None:
        return _EXPORT
    if best.gain is None or best.gain.low <= 0:
        return f"Check the reward and the learning rate before you pay for more. {_offer(ahead, study)}"
    if result.advice and result.advice.has_grounds_to_stop:
        action = "More training should gain little, though it is too soon to be sure of that."
        if result.advice.action == "stop":
            action = "Stop here, since more training should gain little."
        if rival := _rival(result, best):
            action = f"The best recipe should gain little more, so give any more compute to {rival}."
        return f"{action} {_offer(ahead, study)} {_EXPORT}"
    return f"Add a tier to the study and run it again. {_offer(ahead, study)}"


def _raise_budget(result: StudyResult) -> str:
    return f"Raise budget.{result.spending.budget_unit} to go on, since too little of it is left."


def _has_ended(result: StudyResult) -> bool:
    return all(arm.status in ("finished", "parked", "stopped") for arm in result.arms)


def _chances(result: StudyResult) -> dict[str, float]:
    """Return each recipe's chance of being the best after more training, the likeliest first."""
    entries = result.comparison.entries if result.comparison else []
    chances = {each.name: each.probability_best for each in entries if each.probability_best is not None}
    return dict(sorted(chances.items(), key=lambda pair: -pair[1]))


def _rival(result: StudyResult, best: ArmResult) -> str | None:
    """Name the recipe that is likeliest to be the best after more training, if it is not the best now."""
    likeliest = next(iter(_chances(result)), None)
    return None if likeliest == best.name_without_seed else likeliest


def _chance_of_leading(result: StudyResult, best: ArmResult) -> str | None:
    chances = _chances(result)
    if not result.comparison or len(chances) < 2 or best.name_without_seed not in chances:
        return None
    horizon = f"{compact(result.comparison.at)} {UNIT_NAMES[result.compute_unit]}"
    own = f"At {horizon}, its recipe's chance of being the best is {percent(chances[best.name_without_seed])}"
    return f"{own}, and {rival} has {percent(chances[rival])}." if (rival := _rival(result, best)) else f"{own}."


def _finish(result: StudyResult, offer: str = "", study: Study | None = None) -> str:
    if any(arm.status == "running" for arm in result.arms):
        action = "Wait for the run that is under way."
    elif all(not arm.is_trained_here for arm in result.arms if arm.status in ("waiting", "paused")):
        action = "Run `rlscale evaluate` again when the trainer has saved more checkpoints."
    else:
        action = "Run the study again to go on."
    # A budget will park some of the arms, so what all of them would take says little.
    cost = None if study and study.budget else result.spending.to_finish
    return action + offer + (f" Finishing every tier would take {cost}." if cost else "")


def _offer(ahead: NextTier, study: Study) -> str:
    """Say what the best recipe's next tier would take and give."""
    unit = UNITS_OF_TIERS.get(study.tiers.unit, study.tiers.unit)
    amount = math.ceil(ahead.budget) if unit == "steps" else ahead.budget
    which = "Training the best recipe" if len(study.models) * len(study.recipes) > 1 else "Training"
    seeds = f" on each of {ahead.seeds} seeds" if ahead.seeds > 1 else ""
    cost = f"{which} to {compact(amount)} {unit}{seeds} would take {ahead.cost}"
    if ahead.forecast and ahead.gain:
        return f"{cost}, and {_move(ahead.forecast.score - ahead.gain.score, ahead.forecast)}."
    if not ahead.is_within_reach:
        return f"{cost}. Its score is unknown, since {UNTESTED}."
    return f"{cost}."


def _move(now: float, then: Estimate) -> str:
    return f"should take the score's trend from {now:.3f} to {then.spelt_out()}"


def _for_another_trainer(best: ArmResult, advice: Advice | None) -> str:
    if best.has_fallen:
        return f"Stop the trainer, since the score has fallen. {_EXPORT}"
    computes, spent = [each.compute for each in best.outlook], best.curve[-1].compute
    now, then = (interpolate(at, computes, best.outlook) if computes else None for at in (spent, 2 * spent))
    if not (advice and now and then):
        return "Run `rlscale evaluate` again when there are more checkpoints, since these give no forecast of a gain."
    action = "More training should gain little" if advice.has_grounds_to_stop else "Keep training"
    return f"{action}: paying as much again {_move(now.score, then)}."
