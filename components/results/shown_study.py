"""A study's results as Python gets them: with a short repr, a data frame and a figure."""

from typing import Any

from rlscale.components.results.study_result import StudyResult
from rlscale.components.scaling.chart import Chart
from rlscale.components.scaling.shown import Shown

_OF_A_POINT = {"step", "compute", "flops", "tokens", "device_hours", "money", "score", "low", "high", "mean_length"}


class Results(Shown, StudyResult):
    def headline(self) -> str:
        sentences = [*self.alarms, self.answer, self.next_step]
        return " ".join(filter(None, sentences)) or f"The study '{self.study}' has no scores yet."

    def rows(self) -> list[dict[str, Any]]:
        """Give a row for each arm, suite and checkpoint, with the best arm first."""
        return [
            {"arm": arm.name, "status": arm.label, "suite": suite.suite}
            | {"step": point.step}
            | point.model_dump(include=_OF_A_POINT)
            for arm in self.best_first()
            for suite in arm.suites
            for point in suite.curve
        ]

    def chart(self) -> Chart | None:
        from rlscale.components.results.report.charts import scaling_chart

        chart = scaling_chart(self.best_first(), self.compute_unit) if self.arms else None
        return chart if chart and chart.groups else None
