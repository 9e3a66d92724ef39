"""What a study may spend, and what its compute costs."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from rlscale.components.core.settings.fields import OneOrMore, Positive, Settings, optional

BudgetUnit = Literal["flops", "device_hours", "money"]
BUDGET_UNITS: tuple[BudgetUnit, ...] = get_args(BudgetUnit)


class Prices(Settings):
    gpu_hour: Positive | None = None
    training_flops_per_second: Positive | None = None
    serving_flops_per_second: Positive | None = None
    peak_flops_per_second: Positive | None = optional(None)
    utilisation: Annotated[OneOrMore[Annotated[Positive, Field(le=1)]], Field(max_length=2)] = optional([0.05, 0.3])
    """The least and the most share of the peak that is assumed until a step has been timed."""


class StudyBudget(Settings):
    """A total for the whole study, evaluation included."""

    flops: Positive | None = None
    device_hours: Positive | None = None
    money: Positive | None = None
    keep: list[str] = []
    """Arms whose names contain any of these are not parked."""

    @property
    def unit(self) -> BudgetUnit:
        return next(unit for unit in BUDGET_UNITS if getattr(self, unit))

    @property
    def total(self) -> float:
        return float(getattr(self, self.unit))

    @model_validator(mode="before")
    @classmethod
    def _names_its_unit(cls, value: Any) -> Any:
        if isinstance(value, int | float | str):
            raise ValueError("needs its unit: write it like {flops: 1e20}, {device_hours: 200} or {money: 500}")
        has_one_name = isinstance(value, dict) and isinstance(value.get("keep"), str)
        return value | {"keep": [value["keep"]]} if has_one_name else value

    @model_validator(mode="after")
    def _has_one_total(self) -> Self:
        if sum(getattr(self, unit) is not None for unit in BUDGET_UNITS) != 1:
            raise ValueError("give exactly one of flops, device_hours and money")
        return self
