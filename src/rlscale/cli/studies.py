"""The commands that work on a study."""

import shlex
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rlscale.api import planning
from rlscale.api import studies as api
from rlscale.cli.command import command
from rlscale.cli.output import Output
from rlscale.cli.results import figure, show_result, show_sizes
from rlscale.components.core.units import byte_size, compact, count_of, duration
from rlscale.components.system.home import quiet_libraries
from rlscale.presets import files_for

if TYPE_CHECKING:
    from rlscale.components.core.records import Reading
    from rlscale.components.results.analyses.cost import TargetPlan
    from rlscale.components.results.study_result import StudyResult
    from rlscale.components.study.planning.plan import PlannedArm
    from rlscale.components.study.preparing.preview import Preview


_MOST_ARMS_SHOWN = 24


@command(api.init)
def init(out: Output, **options: Any) -> None:
    path = api.init(**options)
    out.data({"path": str(path)})
    scripts = [each.name for each in files_for(options["trainer"])[1]] if options["trainer"] else []
    beside = f", and {', '.join(scripts)} beside it" if scripts else ""
    out.line(f"Wrote {path}{beside}. Edit it, then check it with `rlscale plan {options['path']}`.")


@command(planning.plan)
def plan(out: Output, **options: Any) -> int:
    result = planning.plan(**options)
    from rlscale.components.results.request import request_of

    out.data(result.model_dump(mode="json"))
    if result.target:
        _show_target(result.target, out)
        return 0
    for note in result.data:
        out.line(note.sentence())
        if note.reading and note.model == result.data[0].model:
            _show_reading(note.reading, out)
    for check in result.checks:
        out.line(check.sentence())
    for preview in result.previews:
        _show_preview(preview, out)
    for arm in result.arms[:_MOST_ARMS_SHOWN]:
        _show_planned_arm(arm, result.tier_unit, out)
    if len(result.arms) > _MOST_ARMS_SHOWN:
        out.line(f"\nAnd {count_of(len(result.arms) - _MOST_ARMS_SHOWN, 'more arm')}, which --json lists.")
    out.line()
    request = request_of(result)
    if len(result.arms) > 1 and request.tiers[1]:
        out.line("All arms, tier by tier", "bold")
        out.table(*request.tiers)
        out.line()
    if result.flops_left is not None:
        out.line(f"In all, {count_of(len(result.arms), 'arm')} will take {compact(result.flops_left)} FLOPs to train.")
    for number, fact in enumerate(request.facts):
        out.line(fact.sentence, None if number else "bold")
    out.line(" ".join(request.basis))
    show_sizes(result.sizes, out)
    out.warnings(note for note in result.notes if note not in (result.refusal or ""))
    if result.report:
        out.line(f"Report: {result.report}")
    if result.refusal:
        print(f"rlscale: {result.refusal}", file=sys.stderr)
    return 2 if result.refusal else 0


def _show_reading(reading: "Reading", out: Output) -> None:
    roles = {reading.question: " (the question)", reading.answer: " (the answer)"}
    readers = f", read as {' and '.join(reading.readers)}" if reading.readers else ""
    out.line(f"  Columns used{readers}: {', '.join(name + roles.get(name, '') for name in reading.used)}.")
    if reading.ignored_tests:
        out.line(f"  Columns that look like tests, and are not run: {', '.join(reading.ignored_tests)}.", "yellow")


def _show_preview(preview: "Preview", out: Output) -> None:
    for environment, prompts in preview.prompts.items():
        for number, prompt in enumerate(prompts, 1):
            out.line(f"\nPrompt {number} of '{environment}', as {preview.model} sees it:", "bold")
            out.line("\n".join(f"| {line}" for line in prompt.split("\n")))
    for environment, call_format in preview.call_formats.items():
        out.line(f"\nIn '{environment}', the tool calls of {preview.model} are read in the {call_format} format.")
    tokens = ", ".join(f"{text} ({token})" for token, text in preview.end_tokens.items())
    out.line(f"\nA turn of {preview.model} ends at: {tokens or 'no token, so only at max_new_tokens'}.")


def _show_target(target: "TargetPlan", out: Output) -> None:
    out.line(target.answer, "bold")
    rows = []
    for mix in target.options[:10]:
        training = compact(mix.rl_flops) + (" (forecast)" if mix.extrapolated else "")
        totals = map(figure, (mix.flops, mix.gpu_hours, mix.money))
        rows.append([mix.name, training, figure(mix.thinking_budget), str(mix.votes), str(mix.score), *totals])
    if rows:
        out.table(
            ["", "RL FLOPs", "Thinking budget", "Votes", "Score (90%)", "Total FLOPs", "GPU-hours", "Money"], rows
        )
    out.warnings(target.warnings)


def _show_planned_arm(arm: "PlannedArm", unit: str, out: Output) -> None:
    from rlscale.components.results.request import clock_time, price

    out.line(f"\n{arm.name} ({arm.parameters:,} parameters, {count_of(arm.steps_done, 'step')} done)", "bold")
    rows = []
    for tier in arm.tiers:
        figures = map(figure, (tier.budget, tier.steps, tier.flops, tier.ranks))
        memory = byte_size(tier.memory_bytes) if tier.memory_bytes else "-"
        costs = [price(tier.cost), clock_time(tier.cost)] if tier.cost and tier.cost.flops else ["-", "-"]
        rows.append([*figures, memory, *costs, "done" if tier.reached else "to do"])
    cost = "Cost" if arm.cost and arm.cost.money else "Device time"
    out.table([f"Tier ({unit})", "Steps", "FLOPs", "Ranks", "Memory a device", cost, "Time", "State"], rows)
    passes = dict.fromkeys(
        f"{tier.micro_batch_tokens:,} tokens{' with activation checkpointing' if tier.activation_checkpointing else ''}"
        for tier in arm.tiers
    )
    if arm.command:
        out.line(f"It runs: {shlex.join(arm.command)}")
    else:
        out.line(f"To fit in memory, it trains on micro-batches of {', then '.join(passes)}.")
    if arm.warm_start_flops_left:
        out.line(f"The warm start takes {compact(arm.warm_start_flops_left)} FLOPs, once for all of the model's arms.")
    if arm.usage_left:
        out.line(f"It has yet to use {arm.usage_left}.")
        if arm.usage_left.tool_seconds is None:
            out.line("Its tools' time is not known until a step has run, and is in no estimate of hours.")
    if arm.probe_flops_left:
        out.line(f"Its probes will take {compact(arm.probe_flops_left)} FLOPs.")
    if arm.decay_flops_left:
        out.line(f"Its learning-rate decay will take {compact(arm.decay_flops_left)} FLOPs.")
    if arm.checkpoints and arm.checkpoint_bytes is not None:
        time = f" (about {duration(arm.device_hours_left * 3600)})" if arm.device_hours_left else ""
        stored = (
            "The store's copy of its best checkpoint"
            if arm.command
            else f"Its {count_of(arm.checkpoints, 'checkpoint')}"
        )
        out.line(
            f"It has {figure(arm.flops_left)} FLOPs of training left{time}, and {figure(arm.evaluation_flops_left)} of "
            f"evaluation. {stored} will take {byte_size(arm.checkpoint_bytes)}."
        )


@command(api.run)
def run(out: Output, **options: Any) -> int:
    result = api.run(**options)
    out.data(result.model_dump(mode="json"))
    show_result(result, out)
    out.line(f"\nTrained {count_of(result.steps_trained, 'step')} in this run.")
    _show_links(result, out)
    return 1 if any(arm.fault for arm in result.arms) else 0


@command(api.evaluate)
def evaluate(out: Output, **options: Any) -> None:
    result = api.evaluate(**options)
    out.data(result.model_dump(mode="json"))
    show_result(result, out)
    _show_links(result, out)


def _show_links(result: "StudyResult", out: Output) -> None:
    out.line(f"Report: {result.report}")
    if result.mlflow_url:
        out.line(f"MLflow: {result.mlflow_url} (`rlscale ui` opens it)")


@command()
def status(out: Output, study: str | None = None, overrides: Sequence[str] = ()) -> None:
    """Show a study's results so far. With no study, list the arms of every stored one."""
    if study:
        result = api.status(study, overrides)
        out.data(result.model_dump(mode="json", exclude={"report", "mlflow_url", "steps_trained", "notes"}))
        show_result(result, out)
        for old in result.earlier_arms:
            out.line(
                f"From earlier settings, the store keeps {count_of(old.steps, 'step')} of {old.name}, id {old.id}."
            )
        return
    rows = []
    for name, stored in api.stored_results():
        for arm in stored.arms:
            score = arm.curve[-1].score if arm.curve else None
            rows.append(
                {"study": name, "arm": arm.name, "status": arm.status, "steps": arm.ledger.steps, "score": score}
            )
    out.data({"arms": rows})
    if not rows:
        out.line("No study has been run yet. Try `rlscale run smoke`.")
        return
    cells = [[compact(v) if isinstance(v, float) else str("" if v is None else v) for v in r.values()] for r in rows]
    out.table([name.capitalize() for name in rows[0]], cells)


@command(api.report)
def report(out: Output, **options: Any) -> None:
    path = api.report(**options)
    out.data({"report": str(path)})
    out.line(f"Report: {path}")


@command()
def doctor(out: Output, study: str = "smoke", overrides: Sequence[str] = ()) -> int:
    """Try a study's hardware settings, store and sandbox with one update of a tiny model."""
    quiet_libraries()
    from rlscale.components.study.preparing.doctor import examine

    marks = {True: "ok", False: "FAILED", None: "skipped"}
    loaded = api.load_study(study, overrides)
    result = examine(loaded, lambda check: out.line(f"{marks[check.passed]:8}{check.name}: {check.detail}"))
    out.data(result.model_dump(mode="json"))
    return 0 if result.healthy else 1


@command(api.export)
def export(out: Output, **options: Any) -> None:
    result = api.export(**options)
    out.data(result.model_dump())
    out.line(f"Wrote step {result.step} of {result.arm} to {result.path}.")
