"""What a study may spend, and what its compute costs."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from rlscale.components.core.settings.fields import OneOrMore, Positive, Settings, optional

BudgetUnit = Literal["flops", "device_hours", "money"]
BUDGET_UNITS: tuple[BudgetUnit, ...] = get_args(BudgetUnit)


class Prices(Settings):
    """Prices turn FLOPs into [hours and money](planning.md#where-the-hours-come-from). Once a step has been timed,
    its speed is used."""

    gpu_hour: Positive | None = None
    """One device costs this many dollars for an hour."""
    answer_tokens: Positive | None = optional(None)
    """Until an arm has trained, its answers are taken to be this long on average, and not of full length."""
    training_flops_per_second: Positive | None = None
    """One device trains at this speed."""
    serving_flops_per_second: Positive | None = None
    """One device samples at this speed."""
    peak_flops_per_second: Positive | None = optional(None)
    """This is one device's peak speed. Setting it or `utilisation` turns off the model of time."""
    utilisation: Annotated[OneOrMore[Annotated[Positive, Field(le=1)]], Field(max_length=2)] = optional([0.05, 0.3])
    """Where the model of time is not used, as on a CPU, a device is taken to reach between these shares of its peak."""

    @property
    def has_own_peak(self) -> bool:
        return bool(self.peak_flops_per_second) or self.utilisation != Prices().utilisation


class StudyBudget(Settings):
    """A [budget](budgets.md) is a total for the whole study, with evaluation. Give it in exactly one unit."""

    flops: Positive | None = None
    """The study may use this many FLOPs."""
    device_hours: Positive | None = None
    """The study may use this many device-hours."""
    money: Positive | None = None
    """The study may cost this much. It needs `prices.gpu_hour`."""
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
