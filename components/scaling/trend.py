"""What a run's own points say: its level, the trend's further gain, its ceiling, and any fall."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from scipy.special import stdtrit

from rlscale.components.core.errors import UserError
from rlscale.components.core.units import compact
from rlscale.components.scaling.curve import MIN_POINTS, Curve
from rlscale.components.scaling.estimate import TAILS, Estimate, Floats, summarise
from rlscale.components.scaling.level import Smoothed, find_fall, find_outliers, has_collapsed
from rlscale.components.scaling.posterior import DRAWS, infer

WIDEST_IDENTIFIED_CEILING = 0.1
# Real runs creep on after their trend has ended, so the ceiling allows for this much log compute of drift.
_CREEP = 0.3
_LEAST_DRIFT = 0.035
_NOISE_THAT_LASTS = 0.2
_SLOPE_AFTER_A_BEND = 0.6
_NORMAL_TAIL = 1.645
# Keeps the share lost by a run near 0 from being all noise.
SMALL_SCORE = 0.05
_LEAST_GAIN = 0.005
_SURE = 0.95
# A level may lie this far above a known ceiling, since people round ceilings and suites are finite.
_CEILING_SLACK = 0.01
_CLEARLY = 0.999
# DeepScaleR's longer answer limits took its AIME score from 0.33 to 0.43.
_EFFECT_OF_A_STAGE = 0.1


@cache
def shocks(stream: int, freedom: float = 1e6) -> Floats:
    """Return even quantiles of Student's t in a fixed random order. Each stream is independent of the others."""
    return np.random.default_rng([1, stream]).permutation(stdtrit(freedom, (np.arange(DRAWS) + 0.5) / DRAWS))


@dataclass(frozen=True)
class OwnSigns:
    """The numbers that a forecast takes from the run itself, with one row for each compute that is forecast."""

    reach: Floats
    """The logarithm of the compute over that of the last point, and 0 before that point."""
    level: Floats
    """The level at the last point, or at the compute itself if that is earlier."""
    top: Floats
    """The known ceiling, or else 1."""
    level_below: Floats
    """How far the level's 90% interval reaches below it."""
    level_above: Floats
    gain: Floats
    """What the trend adds beyond the last point."""
    gain_above: Floats
    scored: Floats
    """0 if the run has never scored, so that its trend is the prior and nothing else; otherwise 1."""
    drift: Floats
    """How far the run has strayed from its trend, as a standard deviation for a factor of e in compute."""
    climb: Floats
    """From the first level to the best."""
    fall: Floats
    """The depth of a fall or a dip."""
    doubted_drop: Floats
    """How far below the level the last point is, if it was left out as an outlier."""
    lost: Floats
    """The share of its best level that the run has lost."""
    collapsed: Floats
    """1 if the run has collapsed already, and otherwise 0."""
    measurement: Floats
    """Half of the 90% interval of one evaluation, where that is what is forecast."""
    stage_doubt: Floats
    """What either side of the interval gains from a stage whose effect has not been seen."""


class Trend:
    """Fits a curve without its outliers, and from the bottom of a dip or the start of a stage, given enough points."""

    def __init__(self, curve: Curve) -> None:
        self.curve = curve
        self.outliers = find_outliers(curve)
        self.kept = self.fitted = curve.without(self.outliers)
        self.smoothed = Smoothed(self.kept)
        self._check_known_ceiling()
        fall = find_fall(self.kept)
        self.dip = fall if fall and fall.is_dip else None
        self.fall = None if self.dip else fall
        if self.dip and np.sum(after := self.kept.compute >= 0.999 * self.dip.low_compute) >= MIN_POINTS:
            self.fitted = self.kept.without(np.flatnonzero(~after))
        self.unseen_stages = [at for at in curve.stages if np.sum(self.kept.compute >= at) < MIN_POINTS]
        """The stages that are yet to come, or have too few points to be fitted alone."""
        if seen := [at for at in curve.stages if at not in self.unseen_stages]:
            self.fitted = self.fitted.without(np.flatnonzero(self.fitted.compute < seen[-1]))
        self.posterior = infer(self.fitted)
        self.end = float(self.kept.compute[-1])

    def _check_known_ceiling(self) -> None:
        if (ceiling := self.curve.ceiling) is None:
            return
        smoothed, units = self.smoothed, self.curve.units
        peak = smoothed.level.argmax()
        if np.mean(smoothed.draws(DRAWS)[:, peak] > ceiling + _CEILING_SLACK) > _CLEARLY:
            raise UserError(
                f"The run is above the ceiling of {units.of(ceiling):g}: its level was "
                f"{units.of(smoothed.level[peak]):.3f} near {compact(smoothed.compute[peak])}. "
                "Raise --ceiling, or leave it out."
            )

    def draws(self, compute: Floats) -> Floats:
        """Draw the fitted level as [draw, compute], with no allowance for what may yet happen."""
        x = self.kept.in_own_units(compute)
        # No family of curves can turn over, so a fall and what was not fitted take the smoothed level instead.
        levels = self.posterior.level(np.minimum(x, 1) if self.fall else x)
        starts_late = bool(self.dip) or len(self.fitted) < len(self.kept)
        unfitted = np.full(len(x), True) if self.fall else (compute < self.fitted.compute[0]) & starts_late
        levels[:, unfitted] += self.smoothed.at(compute[unfitted]) - np.median(levels[:, unfitted], axis=0)
        return levels

    def signs(self, compute: Floats) -> OwnSigns:
        so_far, top = np.minimum(compute, self.end), self.curve.top
        present, future = self.draws(so_far), self.draws(compute)
        fitted, low, high = np.quantile(present, [0.5, *TAILS], axis=0).clip(0, top)
        gain, high_gain = np.quantile(future - present, [0.5, TAILS[1]], axis=0)
        smoothed, best = self.smoothed.at(so_far), self.smoothed.level.max()
        fall, last = self.fall or self.dip, self.smoothed.level[-1]
        doubted_drop = max(last - self.curve.score[-1], 0) if self.end < self.curve.compute[-1] else 0
        # A stage's effect is taken to arrive over one doubling of compute, from its start or from the last point.
        stage_start = max(min(self.unseen_stages, default=np.inf), self.end)
        every_row = np.ones(len(compute))
        return OwnSigns(
            reach=np.log(np.maximum(self.kept.in_own_units(compute), 1)),
            level=np.minimum((fitted + smoothed) / 2, top),
            top=every_row * top,
            level_below=np.hypot(fitted - low, (fitted - smoothed) / 2),
            level_above=np.hypot(high - fitted, (fitted - smoothed) / 2),
            gain=np.median(future, axis=0).clip(0, top) - fitted,
            gain_above=high_gain - gain,
            scored=every_row * (not self.never_scored),
            drift=every_row * np.sqrt(self._drift_variance.mean()),
            climb=every_row * (best - self.smoothed.level[0]),
            fall=every_row * (fall.peak - fall.low if fall else 0),
            doubted_drop=every_row * doubted_drop,
            lost=every_row * (best - last) / (best + SMALL_SCORE),
            collapsed=every_row * (compute >= fall.halfway_compute if fall and fall.is_collapse else 0),
            # A curve with sampling errors is a study's, whose forecasts are checked against single evaluations.
            measurement=every_row * _NORMAL_TAIL * self._noise * (self.curve.sampling_error is not None),
            stage_doubt=_EFFECT_OF_A_STAGE * np.log2(np.clip(compute / stage_start, 1, 2)),
        )

    @cached_property
    def has_gained(self) -> bool:
        first, last = self.draws((self.kept if self.curve.stages else self.fitted).compute[[0, -1]]).clip(0, 1).T
        return bool(np.mean(last - first > _LEAST_GAIN) >= _SURE)

    @property
    def has_fallen_deep(self) -> bool:
        return bool(self.fall and self.fall.is_collapse)

    @property
    def has_just_dropped(self) -> bool:
        """Say whether the last score alone is as low as a collapse, and is known to be no failed evaluation."""
        is_left_out = self.end < self.curve.compute[-1]
        is_evaluated_here = self.curve.sampling_error is not None
        return bool(is_left_out and is_evaluated_here and has_collapsed(self.curve.score[-1], self.smoothed.level[-1]))

    @property
    def never_scored(self) -> bool:
        return bool(self.smoothed.level.max() < _LEAST_GAIN and not self.has_gained)

    @cached_property
    def _noise(self) -> float:
        return float(np.median(self.posterior.noise))

    @property
    def _drift_variance(self) -> Floats:
        return np.asarray(self.posterior.drift**2 + (_NOISE_THAT_LASTS * self._noise) ** 2)

    @cached_property
    def ceiling_draws(self) -> Floats:
        """Draw where the trend ends. For a run that has fallen, that is where it now is."""
        if self.fall:
            return self.draws(np.array([self.end]))[:, 0]
        return np.asarray(np.clip(self.posterior.end + self.posterior.drift_path[:, -1], 0, self.curve.top))

    @cached_property
    def ceiling(self) -> Estimate:
        """Estimate where the run levels off. This means little unless `ceiling_is_identified`."""
        creep = shocks(0, 4) * np.sqrt(_CREEP * (_LEAST_DRIFT**2 + self._drift_variance))
        return summarise(np.clip(self.ceiling_draws + creep + shocks(1) * self.curve.suite_error, 0, self.curve.top))

    @cached_property
    def has_bent(self) -> bool:
        """Say whether the run gained clearly less in its last fifth than in its best fifth."""
        gains = np.diff(np.median(self.draws(np.linspace(self.fitted.compute[0], self.end, 6)), axis=0))
        return bool(gains[-1] < _SLOPE_AFTER_A_BEND * gains.max())

    @cached_property
    def ceiling_is_identified(self) -> bool:
        # The interval without drift is the doubt that more training can remove.
        ceiling = summarise(self.ceiling_draws)
        # Scores stop at the top, which alone can make the interval narrow, so the run must also be near its end.
        left = np.median(self.ceiling_draws - self.draws(np.array([self.end]))[:, 0])
        is_narrow = max(ceiling.high - ceiling.low, left) <= WIDEST_IDENTIFIED_CEILING
        return bool(is_narrow and self.has_bent and not self.unseen_stages)

    def grid(self, reach: float, points: int = 160) -> Floats:
        """Space compute evenly in its logarithm, from the first positive measurement to `reach` times the last."""
        compute = self.curve.compute
        return np.geomspace(compute[compute > 0][0], reach * compute[-1], points)
