"""A study's results as users get them. These fields are the JSON keys of `run` and `status`."""

from typing import Literal

from pydantic import BaseModel, JsonValue, computed_field

from rlscale.components.budget.prices import Cost
from rlscale.components.core.ledger import ComputeUnit
from rlscale.components.core.settings.spending import BudgetUnit
from rlscale.components.drivers.usage import Usage
from rlscale.components.results.analyses.section import Analyses
from rlscale.components.scaling.advice import Advice
from rlscale.components.scaling.comparison import Comparison
from rlscale.components.scaling.diagnosis import Kind
from rlscale.components.scaling.estimate import Estimate
from rlscale.components.scaling.forecast import LeanedOn
from rlscale.components.scaling.grids import Setting
from rlscale.components.scaling.sigmoid import Sigmoid
from rlscale.components.scaling.sizes import Sizes
from rlscale.components.storage.manifest import DataNote
from rlscale.components.study.decisions import Decision, Parking
from rlscale.components.study.standing import BestCheckpoint, Collapse

Status = Literal["waiting", "running", "paused", "parked", "finished", "stopped"]


class PassAtK(Estimate):
    k: int


class CurvePoint(Estimate):
    step: int
    compute: float
    """In the arm's `compute_unit`."""
    flops: float | None
    """This, the tokens and the time are None if another trainer did not record them."""
    tokens: int | None
    device_hours: float | None
    money: float | None = None
    """What training has cost, with any judges. It is None without a price for a device-hour."""
    pass_at_k: list[PassAtK]
    mean_length: float
    truncation_rate: float
    ungraded: int
    """Samples on which the verifier timed out or crashed. They score 0."""
    left_out: int = 0
    """Samples that could not be judged, or whose environment could not start. They are in no score."""
    mean_turns: float = 1.0
    endings: dict[str, float] = {}
    """For an agent, the share of its episodes that ended for each reason."""


class Forecast(Estimate):
    compute: float
    flops: float | None
    from_step: int


class TierResult(BaseModel):
    budget: float
    reached: bool
    step: int | None
    compute: float | None
    """Until the tier is reached, an estimate from the work so far."""
    flops: float | None
    score: float | None
    forecast: Forecast | None
    forecast_held: bool | None


class StageResult(BaseModel):
    """Where a stage began."""

    step: int
    flops: float
    tokens: int
    device_hours: float
    changes: dict[str, JsonValue]


class DecayResult(CurvePoint):
    """The end of a side branch over which the learning rate fell."""

    name: str
    tier: int
    from_step: int
    gain: Estimate | None
    """Over the tier's end, on the same problems."""


class Rewarded(BaseModel):
    """A suite's samples as the training verifier grades them, where a strict verifier gives the scores."""

    curve: list[CurvePoint]
    tiers: list[TierResult]


class SuiteResult(BaseModel):
    suite: str
    verifier: str
    """The one that gives the scores, which is the strict verifier if there is one."""
    problems: int
    samples: int
    chance: float
    """The score of blind guesses, for multiple choice."""
    compute_unit: ComputeUnit
    """It is steps only for another trainer's run that has no count of tokens."""
    tier_unit: str
    curve: list[CurvePoint]
    tiers: list[TierResult]
    gain: Estimate | None
    """The last checkpoint's score less the base model's, on the same problems."""
    sigmoid: Sigmoid | None
    ceiling: Estimate | None
    """None while the curve does not identify it."""
    outlook: list[Forecast]
    """The suite's score from the first step to ten times the compute, as now forecast."""
    collapse_risk: float | None
    """The chance that the run is collapsed at ten times its compute."""
    leaned_on: list[LeanedOn]
    """The related runs that matter to the outlook's end."""
    diagnoses: list[Kind]
    rewarded: Rewarded | None = None
    stages: list[StageResult] = []
    decays: list[DecayResult] = []
    answer: str = ""
    remarks: list[str] = []
    """A sentence on each stage and each decay."""
    warnings: list[str] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def forecast(self) -> Forecast | None:
        """The score at ten times the compute so far."""
        return self.outlook[-1] if self.outlook else None

    @property
    def has_fallen(self) -> bool:
        return bool({"peaked", "collapsed"} & set(self.diagnoses) or (self.gain and self.gain.high < 0))

    @property
    def forecast_in_words(self) -> str:
        """The forecast for a table's cell, or why there is none."""
        if self.forecast:
            return str(self.forecast)
        if "too_few_points" in self.diagnoses:
            return "none: too few checkpoints"
        return "none: it has fallen" if self.has_fallen else "none: no gain seen"


class Spending(BaseModel):
    steps: int
    flops: float | None
    flops_by_pass: dict[str, float]
    tokens: int | None
    device_hours: float | None
    flops_saved: float
    flops_lost: float
    warm_start_flops: float
    """Shared by the model's arms, and not on the compute axis."""
    evaluation_flops: float
    evaluation_device_hours: float
    usage: Usage | None = None
    """This and `evaluation_usage` are None for an arm with no tools and no judge."""
    evaluation_usage: Usage | None = None

    @property
    def usages(self) -> dict[str, Usage]:
        return {name: each for name, each in (("Training", self.usage), ("Evaluation", self.evaluation_usage)) if each}


class ArmResult(SuiteResult):
    """The inherited fields describe the main suite."""

    name: str
    id: str
    status: Status
    fault: str | None = None
    """What stopped the arm's training for good, if that was no collapse."""
    collapse: Collapse | None = None
    """None unless the score is collapsed now, whether or not that stopped the arm."""
    parking: Parking | None = None
    """The decision that parked the arm, for as long as it is parked."""
    best_checkpoint: BestCheckpoint | None = None
    """The trained one with the highest score, which may be the end of a decay."""
    external: str | None = None
    """The folder of another trainer's run."""
    is_trained_here: bool = True
    """Whether running the study trains it, and pays for that."""
    ledger: Spending
    other_suites: list[SuiteResult]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def collapsed(self) -> bool:
        return self.collapse is not None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def best_step(self) -> int | None:
        return self.best_checkpoint.step if self.best_checkpoint else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def reason(self) -> str | None:
        """Why the arm is parked or has stopped."""
        if self.parking:
            return self.parking.reason
        if self.status == "stopped":
            return self.fault or f"its score {self.collapse}."
        return None

    @property
    def label(self) -> str:
        """The status for a heading or a table's cell."""
        return f"{self.status}, collapsed" if self.collapsed else self.status

    @property
    def status_in_words(self) -> str:
        """Whole sentences on why the arm is parked or has stopped, and on any collapse."""
        sentences = []
        if self.parking:
            sentences.append(f"It was {self.parking}")
        if self.fault:
            sentences.append(f"It has stopped: {self.fault}")
        if self.collapse:
            opening = "It has stopped, since its" if self.status == "stopped" and not self.fault else "Its"
            sentences.append(f"{opening} score {self.collapse}.")
        if self.collapse and (best := self.best_checkpoint):
            sentences.append(f"Its best checkpoint is step {best.step}, at {best.score:.3f}.")
        return " ".join(sentences)

    @property
    def name_without_seed(self) -> str:
        return self.name.rpartition("/")[0]

    @property
    def suites(self) -> list[SuiteResult]:
        return [self, *self.other_suites]


class EarlierArm(BaseModel):
    name: str
    id: str
    steps: int


class NextTier(BaseModel):
    """Of the best arm's model and recipe, with those of its seeds that have not stopped."""

    name: str
    seeds: int
    tier: int
    budget: float
    is_in_study: bool
    cost: Cost
    forecast: Estimate | None
    gain: Estimate | None
    """Over the level of the curve's trend now, which is not quite the last score."""
    is_within_reach: bool = True
    """False if the tier is further ahead than forecasts have been tested. It then has no forecast."""


class StudySpending(BaseModel):
    """Training and evaluation of all that the store holds, with shared work counted once."""

    flops: float
    device_hours: float
    money: float | None
    budget: float | None
    budget_unit: BudgetUnit | None
    left: float | None
    is_exhausted: bool = False
    """Whether there is work to do, and the budget can pay for none of it."""
    judge_money: float = 0.0
    """What judges cost at their stated prices. `money` includes it."""
    estimated_judge_calls: int = 0
    """The calls whose tokens a judge did not report, and whose cost is an estimate."""
    saved_by_parking: Cost | None = None
    next_tier: NextTier | None = None
    to_finish: Cost | None = None
    """What it would take to bring every arm that is neither parked nor stopped to the top tier."""
    answer: str = ""


class StudyResult(BaseModel):
    study: str
    store: str
    answer: str = ""
    """What the study has found, in a few sentences."""
    next_step: str = ""
    """What to do about it, and what that would cost."""
    advice: Advice | None = None
    """On the best recipe's curve, by the rule of `fit` and `watch`."""
    tier_unit: str
    arms: list[ArmResult]
    compute_unit: ComputeUnit
    """That of the comparison, and of the plot of all arms."""
    comparison: Comparison | None
    """Of the recipes and models on the main suite, with seeds as repeats. None for a study of one arm."""
    best: str | None
    """An arm's name, or None until one has a trained checkpoint's score."""
    decisions: list[Decision]
    spending: StudySpending
    sizes: list[Sizes]
    settings: list[Setting] = []
    """One for each key that the grid varies, once enough of its arms can be compared."""
    analyses: list[Analyses]
    earlier_arms: list[EarlierArm]
    data: list[DataNote]
    damage: list[str] = []
    """A sentence for each damaged file that was met in the store, with what it costs."""
    report: str | None = None
    mlflow_url: str | None = None
    steps_trained: int = 0
    notes: list[str] = []

    @property
    def best_arm(self) -> ArmResult | None:
        return next((arm for arm in self.arms if arm.name == self.best), None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def best_checkpoint(self) -> BestCheckpoint | None:
        """The one that the answer names, that `export --step best` writes, and that MLflow has as a model."""
        return self.best_arm.best_checkpoint if self.best_arm else None

    @property
    def alarms(self) -> list[str]:
        """What must be read beside the answer, since it may make the answer wrong."""
        hacks = [f"{group.name}: {each}" for group in self.analyses for each in group.sections["hacking"].warnings]
        return hacks + self.damage

    def best_first(self) -> list[ArmResult]:
        """Return the best arm, and then the others by their latest score."""
        return sorted(self.arms, key=lambda arm: (arm.name != self.best, -arm.curve[-1].score if arm.curve else 1))

    def analyses_best_first(self) -> list[Analyses]:
        by_name = {group.name: group for group in self.analyses}
        names = dict.fromkeys(arm.name_without_seed for arm in self.best_first())
        return [by_name[name] for name in names if name in by_name]
