"""Giving a command the arguments and the help of the Python function that it calls."""

import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from cyclopts import Parameter, Token

from rlscale.components.core.errors import UserError
from rlscale.presets import preset_names

_POSITIONAL = ("study", "path", "file", "files", "folder", "sources")
_FOR_EACH_RUN = ("gpu_hour", "devices", "million_tokens", "cost_per_unit")
_ONLY_IN_PYTHON = ("out", "on_update")
# What a signature cannot say: flags that are not named as their argument, and help that many commands share.
_FLAGS = {
    "study": Parameter(help=f"A YAML file, or a preset: {', '.join(preset_names())}."),
    "overrides": Parameter("--set", help="Change a setting, as in --set recipes.lr=1e-5 or --set 'seeds=[0,1,2]'."),
    "max_tiers": Parameter(help="Advance the study by this many tiers, then stop."),
    "max_device_hours": Parameter(help="Pause after about this much device time."),
    "every_seconds": Parameter("--every"),
    "arms": Parameter("--arm"),
    "k": Parameter(consume_multiple=True),
    "sizes": Parameter(consume_multiple=True),
    "new_sizes": Parameter(consume_multiple=True),
    "x": Parameter(help="The column of compute. By default it is guessed from the names."),
    "y": Parameter(help="The column of scores. By default it is guessed from the names."),
    "where": Parameter(help="Keep only some rows, as in type=eval or 'step>=100'."),
    "score_range": Parameter("--range", help="The lowest and highest possible reward, if not 0 and 1."),
    "pattern": Parameter(help=r"A regular expression that finds the numbers, as in 'it (?P<step>\d+) (?P<score>\S+)'."),
    "encoding": Parameter(help="The text's encoding, such as cp1251, if it is not Unicode or Windows-1252."),
    "task": Parameter(help="Your name for the problems and the reward. Runs learn from those imported under the same."),
    "imported": Parameter(help="If this run was itself imported, learn from the others of its task."),
    "plot": Parameter(help="Also write a plot, as .png or .svg."),
    "report": Parameter(help="Also write one page that can be sent, as .html."),
    "pairs": Parameter(help="Also say, for pairs of runs, which has the higher ceiling and which is faster."),
    "ceiling": Parameter(help="A score that no run can pass, such as the share of problems that can be solved."),
    "gpu_hour": Parameter(help="Dollars for an hour of one device. The log must say how long it ran."),
    "devices": Parameter(help="How many devices the run holds."),
    "million_tokens": Parameter(help="Dollars for a million of the tokens that the log counts."),
    "cost_per_unit": Parameter(help="Dollars for one step, or for one of whatever --x counts."),
    "json": Parameter(help="Print one JSON object and nothing else."),
}

Command = Callable[..., int | None]


def command(source: Callable[..., object] | None = None) -> Callable[[Command], Command]:
    """Make a command of a function that takes an Output and then keywords: those of `source`, and its own."""

    def decorate(function: Command) -> Command:
        declared = {**inspect.signature(source or function).parameters, **inspect.signature(function).parameters}
        parameters = [
            each for name, each in declared.items() if name not in _ONLY_IN_PYTHON and each.kind != each.VAR_KEYWORD
        ]
        parameters.append(inspect.Parameter("json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=bool))
        parameters = [_for_command_line(each, is_first=not index) for index, each in enumerate(parameters)]
        function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        function.__annotations__ = {each.name: each.annotation for each in parameters}
        function.__doc__ = (source or function).__doc__
        return function

    return decorate


def _for_command_line(parameter: inspect.Parameter, *, is_first: bool) -> inspect.Parameter:
    is_positional = (is_first and parameter.name in _POSITIONAL) or parameter.name == "destination"
    kind: Any = parameter.annotation
    if is_positional or parameter.name in _POSITIONAL:
        # Python may pass a path or a loaded study here, but a command line has only text.
        kind = list[str] if parameter.name in ("sources", "files") else str | None
    settings = [_FLAGS.get(parameter.name, Parameter())]
    if parameter.name == "related" and kind is not bool:
        kind = Sequence[str]
        settings.append(Parameter(consume_multiple=True))
    if parameter.name in _FOR_EACH_RUN and kind != float | None:
        kind = Sequence[str] | None
    if kind in (int, int | None, Sequence[int]):
        settings.append(Parameter(converter=_whole_numbers))
    if parameter.name == "step":
        settings.append(Parameter(converter=_step, show_choices=False))
    if parameter.default is not True:
        settings.append(
            Parameter(negative=(), show_default=bool(parameter.default) and parameter.default is not parameter.empty)
        )
    return parameter.replace(
        kind=parameter.POSITIONAL_ONLY if is_positional else parameter.KEYWORD_ONLY,
        annotation=Annotated[kind, *settings],
    )


def _step(kind: Any, tokens: Sequence[Token]) -> int | str:
    if (text := tokens[-1].value) != "best" and not text.removeprefix("-").isdecimal():
        raise UserError(f"{tokens[0].keyword} takes whole numbers, such as 2, or the word best.")
    return text if text == "best" else int(text)


def _whole_numbers(kind: Any, tokens: Sequence[Token]) -> int | list[int]:
    """Read a flag's whole numbers, refusing 1.5 where Cyclopts would round it."""
    try:
        numbers = [int(token.value) for token in tokens]
    except ValueError:
        raise UserError(f"{tokens[0].keyword} takes whole numbers, such as 2.") from None
    return numbers if kind == Sequence[int] else numbers[-1]
