"""What a log tells beside its score: entropy, KL, lengths, token counts and the run's settings, under any name."""

import re
from contextlib import suppress
from typing import Any

import numpy as np

from rlscale.components.core.errors import UserError
from rlscale.components.scaling.health import Signal
from rlscale.components.scaling.logs.names import metric_of, run_of, words_of
from rlscale.components.scaling.logs.table import Table, finite_pairs, is_numeric
from rlscale.components.scaling.logs.totals import grows_with_steps

_ANSWER = "(completions?|response|generation|gen|seq|output)"
_NAMES = {
    "entropy": r"(.* )?entropy( .*)?",
    "kl": r"(.* )?kl( .*)?",
    "length": rf"((.* )?{_ANSWER} (.* )?|mean |avg )?(lengths?|len)( mean| avg)?",
    "truncated": rf"(.* )?({_ANSWER} (length )?clip(ped)? ratio|truncated|truncation rate|no eos ratios avg)",
    "silent_groups": r"(.* )?(frac reward zero std|zero std share)",
}
# Extremes, settings, and the KL between two steps' policies, which is on another scale than that from the reference.
_SOMETHING_ELSE = re.compile(
    r"\b(min|max|coef|coeff|beta|bonus|mask|rewards|error|approx|ppo|sample|prompt|terminated|(in)?correct|"
    r"eval|val|test|rollout corr)\b|(?<!zero )\bstd\b"
)
_TOKENS_SO_FAR = re.compile(r"(train )?(num input tokens seen|(num |total )?tokens( seen)?)")
_TOKENS_OF_A_STEP = re.compile(r"perf total num tokens")

_SECRET_NAME = re.compile(
    r"(?i:(^|[\W_])(token|key|pwd|pass|auth|cookie|dsn)$|secret|passw|credential|authorization|webhook)"
    r"|(?i:(api|access|private).?(key|token))|[a-z](Key|Token)$"
)
# A login in an address, a key among an address's parameters or a command's flags, and the keys of known services.
_SECRET_VALUE = re.compile(
    r"://.*@|(?i:(token|key|secret|password|sig|signature)=|--[\w-]*(token|key|secret|password) |\bbearer )"
    r"|\b(hf_|sk-|ghp_|github_pat_|xox[a-z]-|AKIA|wandb_v1_)[\w-]{16}"
)
_COLUMN_OF_A_SETTING = re.compile(r"(?i)(\w+/)?(lr|learning.rate|seed|model|beta|batch.size|(max|total).steps|task)")
_MOST_SETTINGS, _LONGEST = 200, 250


def measure_of(name: str) -> str | None:
    """Say which sign of a run's health a column holds, if any."""
    words = words_of(metric_of(name))
    found = (measure for measure, pattern in _NAMES.items() if re.fullmatch(pattern, words))
    return None if _SOMETHING_ELSE.search(words) else next(found, None)


def read_signals(table: Table, x: str, y: str = "") -> dict[str, Signal]:
    """Return each sign of a run's health that the table has for the run whose score is `y`."""
    signals = {}
    # Of several names for one measure, the shortest is the plainest.
    for name in sorted((name for name in table.columns if run_of(name) == run_of(y) and name != y), key=len):
        if (measure := measure_of(name)) and measure not in signals and (signal := column_against(table, x, name)):
            signals[measure] = signal
    return signals


def read_token_counts(table: Table, x: str) -> Signal | None:
    """Return the tokens of prompts and answers that a run had trained on by each step, if its log allows that."""
    for name in table.columns:
        so_far, of_a_step = (each.fullmatch(words_of(name)) for each in (_TOKENS_SO_FAR, _TOKENS_OF_A_STEP))
        if not (so_far or of_a_step) or not (signal := column_against(table, x, name)) or signal.values.min() <= 0:
            continue
        steps, tokens = signal.compute, signal.values
        if of_a_step and steps[0] <= 1 and (np.diff(steps) == 1).all():
            return Signal(name, steps, tokens.cumsum())
        if so_far and (np.diff(tokens) > 0).all() and grows_with_steps(steps, tokens):
            return signal
    return None


def column_against(table: Table, x: str, name: str) -> Signal | None:
    """Return a column's numbers against the compute, with the later of any that repeat. A bad column gives None."""
    rows = np.intersect1d(table.columns[x].rows, table.columns[name].rows, assume_unique=True)
    both = Table(table.origin, table.format, {each: table.columns[each].on(rows) for each in (x, name)})
    with suppress(UserError):
        if len(rows) and is_numeric(both.columns[name]):
            _, compute, values = finite_pairs(both, x, name, rows)
            distinct, from_end = np.unique(compute[::-1], return_index=True)
            return Signal(name, distinct, values[::-1][from_end]) if len(distinct) else None
    return None


def settings_of(table: Table) -> dict[str, str]:
    """Return the settings that a log states, and its columns that name one and never change."""
    constant = {
        name: column.cells[0]
        for name, column in table.columns.items()
        if _COLUMN_OF_A_SETTING.fullmatch(name) and column.is_constant
    }
    return plain_settings(constant | table.settings)


def plain_settings(settings: dict[str, Any]) -> dict[str, str]:
    """Keep, as text, the settings that are single values and no secrets."""
    plain = {name: _text(value) for name, value in settings.items() if not _SECRET_NAME.search(name)}
    kept = [(name, text) for name, text in plain.items() if text and not _SECRET_VALUE.search(text)]
    return dict(kept[:_MOST_SETTINGS])


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"
    return str(value)[:_LONGEST].encode(errors="replace").decode() if isinstance(value, str | int) else ""
