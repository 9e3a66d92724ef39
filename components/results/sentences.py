"""A suite's results, and an agent's episodes, in plain words."""

import json
from collections.abc import Sequence

from rlscale.components.core.units import compact, count_of
from rlscale.components.environments.calls import Call, write_call
from rlscale.components.results.study_result import SuiteResult
from rlscale.components.scaling.diagnosis import Kind
from rlscale.components.scaling.estimate import percent
from rlscale.components.scaling.forecast import describe_leaning
from rlscale.components.storage.history import Checkpoint

_WORRYING_TRUNCATION = 0.1
_WORTH_TELLING_APART = 0.01
ENDINGS = {
    "done": "the environment ended it",
    "empty": "the model's turn was empty, or only thinking",
    "turns": "it reached max_turns",
    "tokens": "it reached max_new_tokens",
    "tool_time": "a tool ran past tool_seconds",
    "tool_output": "a tool's output was over max_tool_tokens",
    "crash": "the environment crashed",
}
"""The ways in which an episode can end without the model's final answer."""


def answer_for(result: SuiteResult, diagnoses: dict[Kind, str]) -> str:
    if not result.curve:
        return "Nothing has been evaluated yet."
    first, last = result.curve[0], result.curve[-1]
    if first.step:
        return f"Step {last.step} scores {last}. The base model's score is missing, so the gain is not known."
    if result.gain is None:
        return f"The base model scores {first}; no trained one has a score."
    cost = count_of(last.step, "step") + (f" and {compact(last.flops)} FLOPs" if last.flops else "")
    change = f"from {first.score:.3f} to {last.score:.3f} in {cost}"
    margin = f"90% interval {result.gain.low:+.3f} to {result.gain.high:+.3f}"
    if result.gain.low <= 0 and (fall := diagnoses.get("collapsed") or diagnoses.get("peaked")):
        return f"{fall} In all, the score went {change} ({margin})."
    if result.gain.high < 0:
        return f"The score fell {change}, a change of {result.gain.score:+.3f} ({margin}). Training did harm here."
    if result.gain.low <= 0:
        return (
            f"No gain was seen. The score went {change}, which this suite cannot tell from no change ({margin}). "
            "That says little about what much more compute would do."
        )
    rise = f"The score rose {change}, a gain of {result.gain.score:.3f} ({margin})."
    if not result.outlook:
        return " ".join([rise, *diagnoses.values()]).replace(
            "No gain stands", "But over all checkpoints no gain stands"
        )
    ceiling = diagnoses.get("ceiling_not_identified", "The ceiling is not identified yet.")
    if result.ceiling:
        ceiling = f"If it keeps to its trend, the score levels off at {result.ceiling}."
    leaning = f" {describe_leaning(result.leaned_on)}" if result.leaned_on else ""
    return (
        f"{rise} At ten times the compute, expect {result.outlook[-1]}. The risk that the score collapses by then is "
        f"{percent(result.collapse_risk or 0)}.{leaning} {ceiling}"
    )


def stages_and_decays(result: SuiteResult) -> list[str]:
    sentences = [
        f"A stage began after step {stage.step}. It set "
        + " and ".join(f"{key} to {value}" for key, value in stage.changes.items())
        + "."
        for stage in result.stages
    ]
    for decay in result.decays:
        gain = decay.gain
        change = f", a change of {gain.score:+.3f} ({gain.low:+.3f} to {gain.high:+.3f})" if gain else ""
        steps = count_of(decay.step - decay.from_step, "step")
        sentences.append(
            f"With the learning rate decayed over {steps} from the end of tier {decay.tier}, it scores {decay}{change}."
        )
    return sentences


def warnings_for(result: SuiteResult, diagnoses: dict[Kind, str], cut_short: float) -> list[str]:
    shown = ("outlier", "dipped", "staged")
    warnings = [text for kind, text in diagnoses.items() if kind in shown and text not in result.answer]
    if cut_short > _WORRYING_TRUNCATION:
        warnings.append(
            f"{cut_short:.0%} of the last checkpoint's samples were cut off at max_new_tokens. "
            "If they had not answered by then, the score is too low, and you should raise that limit."
        )
    if result.rewarded and result.curve:
        strict, rewarded = result.curve[-1], result.rewarded.curve[-1]
        if strict.step == rewarded.step and abs(rewarded.score - strict.score) >= _WORTH_TELLING_APART:
            warnings.append(
                f"The scores are by the strict verifier, {result.verifier}. The training verifier gives the last "
                f"checkpoint {rewarded.score:.3f}, against {strict.score:.3f}."
            )
    if result.chance and result.curve:
        reading = "is above" if result.curve[-1].low > result.chance else "is not clearly above"
        warnings.append(f"Guessing scores {result.chance:.3f}, and the last checkpoint {reading} that.")
    if ungraded := sum(point.ungraded for point in result.curve):
        who = "The verifier or the environment" if result.curve[-1].endings else "The verifier"
        warnings.append(f"{who} timed out or crashed on {count_of(ungraded, 'sample')}, which scored 0.")
    if left_out := sum(point.left_out for point in result.curve):
        warnings.append(f"The scores leave out {count_of(left_out, 'sample')} that could not be graded.")
    for ending, share in result.curve[-1].endings.items() if result.curve else ():
        if ending in ("empty", "turns", "tool_time", "tool_output") and share > _WORRYING_TRUNCATION:
            warnings.append(f"{share:.0%} of the last checkpoint's episodes ended since {ENDINGS[ending]}.")
    evaluated = {point.step for point in result.curve}
    for tier in result.tiers:
        if tier.step is not None and tier.score is None and tier.step < max(evaluated, default=0):
            warnings.append(
                f"The tier of {compact(tier.budget)} has no score: it was added after the run passed it, "
                "or a record of its checkpoint is lost."
            )
    return warnings


def warnings_for_external(result: SuiteResult, line: Sequence[Checkpoint], *, is_held_out: bool) -> list[str]:
    """Say what is less sure about a run that another trainer made."""
    warnings = []
    if is_held_out:
        warnings.append(
            f"'{result.suite}' is held out only from this study's own training. If the other trainer saw these "
            "problems, the scores are too high; give the suite `data` that it never saw."
        )
    if unscored := sorted({each.step for each in line if each.evaluated} - {point.step for point in result.curve}):
        warnings.append(f"These steps were saved, and have no score: {', '.join(map(str, unscored))}.")
    return warnings


def transcript(conversation: str, ending: str) -> str:
    lines = []
    for message in json.loads(conversation):
        if message["role"] == "tool":
            lines.append(f"Tool {message['name']}: {message['content']}")
            continue
        calls = [f"calls {write_call(Call(**each['function']))}" for each in message.get("tool_calls", [])]
        parts = [message.get("reasoning_content"), message["content"], *calls]
        lines.append(f"Model: {' '.join(filter(None, parts))}")
    return "\n".join(lines + ([f"(The episode ended, since {ENDINGS[ending]}.)"] if ending in ENDINGS else []))
