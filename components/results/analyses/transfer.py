"""Whether the gain shows on problems of a kind that was not trained on, and whether the model forgets."""

from collections.abc import Mapping, Sequence

from rlscale.components.results.analyses.section import (
    Cell,
    Plot,
    Section,
    Table,
    estimate,
    line,
    resample,
    signed,
    surely_positive,
    table_of,
)
from rlscale.components.scaling.estimate import Floats


def transfer(
    compute: Floats, suites: Mapping[str, Floats], others: Sequence[str], text_loss: Floats | None, unit: str = "FLOPs"
) -> Section:
    """Measure the gain on every suite, and any forgetting. Only the `others`, which were not trained on, count.

    Scores are [seed, checkpoint, problem] from the base model on; `text_loss` is [seed, stage, passage].
    """
    draws = {name: resample(scores) for name, scores in suites.items()}
    gains = {name: each[-1] - each[0] for name, each in draws.items()}
    rose = [name for name in others if surely_positive(gains[name])]
    fell = [name for name in others if surely_positive(-gains[name])]
    figures = {f"gain_{name}": estimate(gain) for name, gain in gains.items()}
    sentences = [f"On {name} the score changes by {signed(figures[f'gain_{name}'])}." for name in others]
    warnings = [f"The score on {name} fell. If it matters, add problems like it to training." for name in fell]
    if text_loss is None:
        sentences.append("Set probes.text to measure forgetting.")
    else:
        losses = resample(text_loss)
        figures["text_loss_change"] = estimate(losses[-1] - losses[0])
        sentences.append(
            f"The log-loss on held-out text changes by {signed(figures['text_loss_change'])} nats a token, from "
            f"{losses[0, 0]:.3f}."
        )
        if surely_positive(losses[-1] - losses[0]):
            warnings.append(
                "The model predicts held-out text worse than before: it is forgetting. A higher kl slows that."
            )
    lines = [line(name, compute[1:], each[1:]) for name, each in draws.items()]
    plot = Plot(x_label=f"RL compute ({unit})", y_label="Score", lines=lines)
    rows: list[list[Cell]] = [
        [name, each[0, 0], each[-1, 0], (gain := figures[f"gain_{name}"]).score, gain.low, gain.high]
        for name, each in draws.items()
    ]
    table = Table(name="Paired gains", headings=["Suite", "Base", "Trained", "Gain", "Low", "High"], rows=rows)
    tables = [table, table_of("Score by suite", plot)]
    section = Section(answer=" ".join(sentences), figures=figures, plot=plot, tables=tables, warnings=warnings)
    if not others:
        return section.concluding("cannot tell", "Cannot tell. Add a suite with `data` from another source to see.")
    if rose:
        return section.concluding("yes", f"Yes, to {', '.join(rose)}.")
    return section.concluding("no" if fell else "cannot tell")
