"""A comparison in words, a table and charts: which runs to keep, what that costs, what to expect, and how sure."""

from collections.abc import Iterator, Sequence

import numpy as np

from rlscale.components.core.units import count_of, first_few
from rlscale.components.scaling.advice import LEAST_GAIN_OF_A_DOUBLING
from rlscale.components.scaling.brief import Brief, Fact, Panel, basis_of, expected_score, table_of, way_to_target
from rlscale.components.scaling.chart import COLOURS, GREY, Chart, Group, Series, curve_series
from rlscale.components.scaling.comparison import Comparison, Standing
from rlscale.components.scaling.diagnosis import Diagnosed, Kind
from rlscale.components.scaling.estimate import percent
from rlscale.components.scaling.forecast import TESTED_REACH, UNTESTED, describe_leaning, is_within_reach
from rlscale.components.scaling.measure import Measure, dollars
from rlscale.components.scaling.pairs import Entry

_MOST_NAMED = 6
# Costs that differ by less than this factor are not worth a word.
_ALIKE_IN_COST = 1.05
_STATES: dict[Kind, str] = {
    "collapsed": "collapsed",
    "peaked": "falling",
    "too_few_points": "too few points",
    "no_gain": "no gain",
}
_LEFT_OVER = {
    "nothing left to buy": "every run is then at {at}",
    "unlikely to change the result": "no use of it is likely to change which run is the best at {at}",
    "too little for any step": "it is too little to take another run far enough to judge",
}


def brief_of(
    result: Comparison, entries: Sequence[Entry], fits: Sequence[Diagnosed], score_name: str, *, is_for_next_tier: bool
) -> Brief:
    runs = {entry.name: (entry, fit) for entry, fit in zip(entries, fits, strict=True)}
    ranked = sorted(result.entries, key=lambda each: _rank(result, each))
    brief = Brief(scope=_scope(result, entries, score_name), hint=_hint(result, entries), details=_details(result))
    leader = next((each for each in ranked if each.name == result.leader), None)
    has_target = any(each.target for each in ranked)
    if has_target and is_for_next_tier:
        brief.title = f"{result.first_to_target or 'No run'} is likely to reach the target first"
    elif leader and is_for_next_tier:
        brief.verdict = _next_tier_advice(result, leader, runs[leader.name][1])
    elif leader:
        brief.title, brief.verdict = _decision(result, ranked)
        brief.facts += _costs(result, ranked)
        brief.facts += _outlook(result, ranked, leader, runs[leader.name][1])
    else:
        brief.title, brief.verdict = "No run can be forecast", _why_none_is_forecast(result)
    if has_target:
        brief.facts.append(_race(result))
    brief.headings, brief.rows = table_of([_row(result, each) for each in ranked])
    brief.basis = basis_of([(entry.name, entry.cost, fit.forecaster) for entry, fit in runs.values()])
    series = {each.name: _series(result, each, *runs[each.name]) for each in ranked}
    brief.chart = _overview(result, ranked, series, score_name)
    brief.panels = _panels(result, ranked, series, score_name)
    return brief


def _rank(result: Comparison, entry: Standing) -> tuple[bool, bool, float, float]:
    promise = entry.forecast.score if entry.forecast else -1
    return entry.name != result.leader, entry.action == "stop", -promise, -entry.score


def _names(entries: Sequence[Standing]) -> str:
    *others, last = (each.name for each in entries)
    if len(entries) > _MOST_NAMED:
        return first_few([*others, last], _MOST_NAMED - 1)
    return f"{', '.join(others)} and {last}" if others else last


def _costs_at_horizon(result: Comparison, entries: Sequence[Entry]) -> tuple[float, float] | None:
    """Return the least and the most that a run costs by the horizon, if they differ."""
    costs = [float(entry.cost.of(each.at)) for entry, each in zip(entries, result.entries, strict=True) if entry.cost]
    return (min(costs), max(costs)) if costs and max(costs) > _ALIKE_IN_COST * min(costs) else None


def _scope(result: Comparison, entries: Sequence[Entry], score_name: str) -> str:
    measure = result.measure
    scope = f"{count_of(len(entries), 'run')} are compared on '{score_name}' at equal {measure.noun}"
    if span := _costs_at_horizon(result, entries):
        least, most = map(dollars, span)
        return f"{scope}, not at equal cost: by {measure.place(result.at)}, a run costs from {least} to {most}."
    if measure.is_steps and not entries[0].cost:
        return f"{scope}, whatever a step costs in each."
    return f"{scope}."


def _hint(result: Comparison, entries: Sequence[Entry]) -> str:
    if span := _costs_at_horizon(result, entries):
        return f"To compare at equal cost, give --at in dollars, as in --at '{dollars(span[1])}'."
    if not entries[0].cost:
        return "For dollars, give --gpu-hour and --devices, --million-tokens or --cost-per-unit."
    return ""


def _why_none_is_forecast(result: Comparison) -> str:
    if any("untested_reach" in each.diagnoses for each in result.entries):
        return f"The scores at {result.measure.place(result.at)} are unknown, since {UNTESTED}."
    if any("too_few_points" in each.diagnoses for each in result.entries):
        return "None is forecast, since each has fallen or has too few points."
    return "None is forecast, since each has fallen."


def _next_tier_advice(result: Comparison, leader: Standing, fit: Diagnosed) -> str:
    assert leader.in_log_units and leader.probability_best is not None
    at, forecast = result.measure.place(result.at), leader.in_log_units.forecast
    if len(result.entries) == 1:
        return f"Over {count_of(leader.seeds, 'seed')}, {leader.name} is forecast to score {forecast} at {at}."
    outlook = f"At {at} it should score {forecast}."
    if sum(each.forecast is not None for each in result.entries) > 1:
        outlook += f" Its chance of being the best is {percent(leader.probability_best)}.{_left_out(result)}"
    if not fit.rose:
        return f"None has earned the next tier. {leader.name} leads but is not rising. {outlook}"
    if leader.probability_best < 2 / 3:
        return f"It is too close to choose yet. If only one can have the next tier, give it to {leader.name}. {outlook}"
    return f"Give the next tier to {leader.name}. {outlook}"


def _left_out(result: Comparison) -> str:
    unknown = [each for each in result.entries if {"untested_reach", "too_few_points"} & set(each.diagnoses)]
    return f" That leaves out {count_of(len(unknown), 'run')} that cannot be forecast so far." if unknown else ""


def _decision(result: Comparison, ranked: Sequence[Standing]) -> tuple[str, str]:
    kept = [each for each in ranked if each.action == "continue"]
    stopped = [each for each in ranked if each.action == "stop"]
    if stopped:
        title = f"Keep {count_of(len(kept), 'run')}, and stop {len(stopped)}"
        verdict = f"Keep {_names(kept)}. Stop {_names(stopped)}."
    else:
        title, verdict = "Keep every run", "Stop none yet."
    if _gains_little(ranked):
        least = LEAST_GAIN_OF_A_DOUBLING * result.score_range.width
        verdict += (
            f" But none should end {least:g} above the best score now, so consider stopping them all, "
            f"and taking {max(ranked, key=lambda each: each.score).name} as it is."
        )
    going = [each for each in kept if each.look_again]
    if len(going) > 1 and any(each.look_again != each.until for each in going):
        when = f"when {going[0].name} is at {Measure(result.unit).place(going[0].look_again or 0)}"
        verdict += f" Compare again {when}, with what is then left, since the plan may change."
    return title, verdict


def _gains_little(entries: Sequence[Standing]) -> bool:
    """Say whether there is training to do, and all of it is forecast to leave the best score about where it is."""
    going = [each for each in entries if each.planned]
    bar = max(each.score for each in entries) + LEAST_GAIN_OF_A_DOUBLING
    return bool(going) and all(each.forecast and each.forecast.score < bar for each in going)


def _costs(result: Comparison, ranked: Sequence[Standing]) -> Iterator[Fact]:
    assert result.planned is not None and result.saved is not None
    amount, at = result.currency.amount, result.measure.place(result.at)
    verb = "costs" if result.currency.is_money else "takes"
    if result.budget is not None:
        sentence = f"The plan {verb} {amount(result.planned)} of the budget of {amount(result.budget)}."
        if result.left_over:
            sentence += f" The rest is left, since {_LEFT_OVER[result.left_over].format(at=at)}."
    elif result.planned:
        sentence = f"Going on to {at} {verb} a further {amount(result.planned)}."
    else:
        sentence = f"What is kept has already come to {at}."
    if result.currency.is_money:
        sentence = f"So far the runs have cost {dollars(sum(each.money or 0 for each in ranked))}. {sentence}"
    yield Fact(label="Still to spend", figure=amount(result.planned), sentence=sentence)
    if result.saved > 0:
        whole = amount(result.planned + result.saved)
        sentence = f"With every run going on to {at} it would be {whole}, so this saves {amount(result.saved)}."
        yield Fact(label="Saved", figure=amount(result.saved), sentence=sentence)


def _outlook(result: Comparison, ranked: Sequence[Standing], leader: Standing, fit: Diagnosed) -> Iterator[Fact]:
    assert leader.until is not None
    # A budget may end before the horizon does.
    compute = min(leader.until, leader.at)
    forecast = None
    if fit.forecaster and not fit.is_down and is_within_reach(compute, leader.compute):
        forecast = result.score_range.estimate(fit.forecaster.predict(np.array([compute]))[0])
    now = f"{leader.name} is the most promising, and scores {result.score_range.of(leader.score):.3f} now."
    expected = expected_score(forecast, Measure(result.unit).place(compute))
    yield expected.model_copy(update={"sentence": f"{now} {expected.sentence}"})
    if leader.probability_best is None or sum(each.forecast is not None for each in ranked) < 2:
        return
    chance = leader.probability_best
    sentence = f"The chance that {leader.name} is the best at {result.measure.place(result.at)} is {percent(chance)}."
    kept = [each.probability_best for each in ranked if each.action == "continue" and each.probability_best is not None]
    label = "Chance that it is the best"
    if len(kept) > 1 and any(each.action == "stop" for each in ranked):
        chance, label = sum(kept), "Chance that the best run is kept"
        sentence = (
            f"The chance that the best run at {result.measure.place(result.at)} is among those kept is "
            f"{percent(chance)}, and that it is {leader.name} {percent(leader.probability_best)}."
        )
    yield Fact(label=label, figure=percent(chance), sentence=sentence + _left_out(result))


def _race(result: Comparison) -> Fact:
    racing = [each for each in result.entries if each.target]
    assert racing[0].target
    goal = f"{result.score_range.of(racing[0].target.score):g}"
    first = next((each for each in racing if each.name == result.first_to_target), None)
    if first is None:
        chance = percent(sum(each.probability_first or 0 for each in racing))
        sentence = (
            f"No one run is likely to reach {goal} within {TESTED_REACH} times its {Measure(result.unit).noun} "
            f"so far. The chance that any does is {chance}."
        )
        return Fact(label=f"Chance that any reaches {goal}", figure=chance, sentence=sentence)
    assert first.target and first.probability_first is not None
    how = "for the least money" if result.at_equal_cost else "first"
    chance = percent(first.probability_first)
    way = way_to_target(first.target, result.score_range, Measure(result.unit))
    sentence = f"{first.name} is the likeliest to reach {goal} {how}, with a chance of {chance}. {way.sentence}"
    return way.model_copy(update={"sentence": sentence})


def _advice(result: Comparison, entry: Standing) -> str:
    if entry.action == "continue" and entry.until and entry.until > entry.compute:
        return f"keep to {Measure(result.unit).place(entry.until)}"
    return {"continue": "keep", "stop": "stop", None: ""}[entry.action]


def _row(result: Comparison, entry: Standing) -> dict[str, str]:
    own, shown, target = Measure(result.unit), entry.in_log_units, entry.target
    state = next((f" ({words})" for kind, words in _STATES.items() if kind in entry.diagnoses), "")
    forecast = "unknown" if "untested_reach" in entry.diagnoses else ""
    when = own.figure(target.compute.value) if target and target.compute.value is not None else "unknown"
    return {
        "Run": entry.name,
        "Advice": _advice(result, entry),
        "Seeds": str(entry.seeds) if any(each.seeds > 1 for each in result.entries) else "",
        "Now at": own.place(entry.compute),
        "Score": f"{result.score_range.of(entry.score):.3f}{state}",
        f"At {result.measure.place(result.at)} (90%)": str(shown.forecast) if shown and shown.forecast else forecast,
        "Chance of being best": "" if entry.probability_best is None else percent(entry.probability_best),
        "Reaches the target at": when if target else "",
        "Chance of being first": "" if entry.probability_first is None else percent(entry.probability_first),
        "Spent": "" if entry.money is None else dollars(entry.money),
        "To spend": dollars(entry.planned) if entry.planned and entry.money is not None else "",
    }


def _details(result: Comparison) -> list[str]:
    ceilings = {each.name: each.in_log_units.ceiling for each in result.entries if each.in_log_units}
    details = [f"If {name} keeps to its trend, it levels off at {level}." for name, level in ceilings.items() if level]
    details += [pair.answer for pair in result.pairs]
    if result.pairs and result.frontier:
        figure = result.measure.figure
        spans = ", then ".join(
            f"{each.name} from {figure(each.start)} to {figure(each.end)}" for each in result.frontier
        )
        details.append(f"At equal {result.measure.noun}, the run that should score best is {spans}.")
    spread = result.seed_spread * result.score_range.width
    luck = f"Until seeds show otherwise, they are taken to end about {spread:g} apart, and at times far more."
    return [*details, luck]


def _series(result: Comparison, standing: Standing, entry: Entry, fit: Diagnosed) -> list[Series]:
    up_to = standing.at if standing.forecast else standing.compute
    series = curve_series(entry.curve, fit.forecaster, up_to, most=200, from_start=True)
    scale = entry.scale(result.measure)
    return [each.model_copy(update={"x": scale.of(np.array(each.x)).tolist()}) for each in series]


def _overview(result: Comparison, ranked: Sequence[Standing], series: dict[str, list[Series]], y: str) -> Chart:
    """Draw the runs that are kept in colour, with the leader's interval alone, and end the others in a cross."""
    groups: list[Group] = []
    faint: dict[str, list[Series]] = {"Stopped": [], "Other runs": []}
    for entry in (each for each in ranked if series[each.name]):
        lines = series[entry.name][1:] or series[entry.name]
        bare = [line.model_copy(update={"low": [], "high": []}) for line in lines]
        if entry.action != "stop" and len(groups) < len(COLOURS):
            shown = [bare[0], *lines[1:]] if entry.name == result.leader else bare
            groups.append(Group(name=entry.name, colour=COLOURS[len(groups)], series=shown))
            continue
        so_far = bare[0].model_copy(update={"role": "faint", "notes": [entry.name] * len(bare[0].x)})
        if entry.action == "stop":
            faint["Stopped"] += [Series(role="stop", x=so_far.x[-1:], y=so_far.y[-1:], notes=[entry.name]), so_far]
        else:
            faint["Other runs"].append(so_far)
    groups += [Group(name=name, colour=GREY, series=lines) for name, lines in faint.items() if lines]
    return Chart(x_label=result.measure.label, y_label=y, groups=groups, log_x=False, from_zero=False)


def _panels(result: Comparison, ranked: Sequence[Standing], series: dict[str, list[Series]], y: str) -> list[Panel]:
    """Give each run a panel, all on the same axes."""
    lines = [line for each in series.values() for line in each]
    scores = [score for line in lines for score in (*line.y, *line.low, *line.high)]
    limits = (0, max(x for line in lines for x in line.x), min(scores), max(scores))
    panels = []
    for number, entry in enumerate(ranked):
        colour = COLOURS[number] if entry.action != "stop" and number < len(COLOURS) else GREY
        group = Group(name=entry.name, colour=colour, series=series[entry.name])
        chart = Chart(x_label=result.measure.label, y_label=y, groups=[group], log_x=False, limits=limits)
        advice, sentences = _advice(result, entry), list(_about(result, entry))
        panels.append(
            Panel(name=entry.name, advice=advice, is_stopped=entry.action == "stop", sentences=sentences, chart=chart)
        )
    return panels


def _about(result: Comparison, entry: Standing) -> Iterator[str]:
    own = Measure(result.unit)
    spent = "" if entry.money is None else f", and has cost {dollars(entry.money)}"
    yield f"It scores {result.score_range.of(entry.score):.3f} at {own.place(entry.compute)}{spent}."
    if entry.in_log_units and entry.in_log_units.forecast and entry.collapse_risk is not None:
        yield expected_score(entry.in_log_units.forecast, own.place(entry.at)).sentence
        yield f"The risk that it has collapsed by then is {percent(entry.collapse_risk)}."
    if entry.target:
        yield way_to_target(entry.target, result.score_range, own).sentence
    if entry.leaned_on:
        yield describe_leaning(entry.leaned_on)
    notes = zip(entry.diagnoses, entry.warnings, strict=True)
    yield from (warning for kind, warning in notes if kind != "ceiling_not_identified")
