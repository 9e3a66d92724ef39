"""What a column is likely to hold, going by its name."""

import re

# Best first. Each must match the whole name.
_COMPUTE = (
    "compute",
    "(total |training )?flops?",
    "(gpu|device) hours",
    "(global )?steps?",
    "(.* )?(steps?|iterations?|iter)",
    "(num |total )?tokens",
    "relative time.*|hours|elapsed.*|runtime",
    "epochs?|episodes?|x",
)
_HELD_OUT = r"(?=.*\b(val|valid|validation|eval|test)\b)"
_RIGHT = r"acc|accuracy|accuracies|correct|correctness|pass|success|solved"
_SCORE = (
    "score",
    rf"{_HELD_OUT}.*\b({_RIGHT}|scores?|rewards?)\b.*",
    rf".*\b({_RIGHT})\b.*",
    r".*\b(scores?|rewards?)\b.*",
    "value|y",
    r".*\b(q?em|exact match)\b.*",
)
_NOT_A_SCORE = re.compile(
    r"\b(min|max|std|stderr|var|low|high|best|worst|aux|format|time|timing|seconds|loss|length|len|frac|steps?|num|"
    r"count|kl rewards?)\b"
)
_LOSS = re.compile(r"\b(loss|nll|perplexity|ppl)\b")
_OF_THE_OPTIMIZER = re.compile(r"(\w+ )?(lr|learning rate|grad norm|kl|entropy|length)")


def words_of(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", name.casefold()))


def metric_of(name: str) -> str:
    """Return a column's name without its run, which W&B puts first as in "run - metric"."""
    return name.rpartition(" - ")[2]


def run_of(name: str) -> str:
    return name.rpartition(" - ")[0]


def compute_rank(name: str) -> int | None:
    # In a W&B export, the shared axis has no run.
    return None if run_of(name) else _rank(words_of(name), _COMPUTE)


def score_rank(name: str) -> int | None:
    metric = words_of(metric_of(name))
    return None if _NOT_A_SCORE.search(metric) else _rank(metric, _SCORE)


def is_loss(name: str) -> bool:
    return bool(_LOSS.search(words_of(metric_of(name))))


def is_diagnostic(name: str) -> bool:
    """Say whether a column describes the training itself, and so can be neither the score nor the compute."""
    return is_loss(name) or bool(_OF_THE_OPTIMIZER.fullmatch(words_of(metric_of(name))))


def _rank(words: str, patterns: tuple[str, ...]) -> int | None:
    return next((rank for rank, pattern in enumerate(patterns) if re.fullmatch(pattern, words)), None)
