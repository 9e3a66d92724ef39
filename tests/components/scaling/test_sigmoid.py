import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.sigmoid import Sigmoid, fit_sigmoid


@given(st.floats(0, 0.4), st.floats(0.5, 1), st.floats(0.05, 0.5), st.floats(0.7, 3), st.sampled_from([1e-3, 1, 1e22]))
def test_an_exact_curve_is_recovered_in_any_unit(start, ceiling, midpoint, exponent, unit):
    truth = Sigmoid(start=start, ceiling=ceiling, midpoint=midpoint * unit, exponent=exponent)
    compute = np.linspace(0, unit, 30)
    fitted = fit_sigmoid(Curve(compute, truth(compute)))
    assert fitted.model_dump() == pytest.approx(truth.model_dump(), rel=2e-2, abs=2e-3)


def test_half_the_gain_has_arrived_at_the_midpoint():
    curve = Sigmoid(start=0.2, ceiling=0.6, midpoint=50, exponent=2)
    assert curve(np.array([0, 50, 150])).tolist() == pytest.approx([0.2, 0.4, 0.56])
