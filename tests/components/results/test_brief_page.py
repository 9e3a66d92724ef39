"""The page that `fit` and `compare` write, in a real browser."""

import numpy as np
import pytest

import rlscale

MARKUP = "<script>document.title='run'</script><b id=injected>"


def log(ceiling):
    steps = np.arange(5, 65, 5)
    noise = np.random.default_rng(0).normal(0, 0.005, 12)
    return {"step": steps, "score": 0.1 + (ceiling - 0.1) / (1 + (25 / steps) ** 2) + noise}


def test_the_first_screen_holds_the_decision_and_each_run_has_a_panel(page, tmp_path):
    runs = {"best": log(0.8), "second": log(0.78), MARKUP: log(0.3)} | {
        f"weak {n}": log(0.2 + n / 99) for n in range(5)
    }
    result = rlscale.compare(runs, at=180, cost_per_unit=4, report=tmp_path / "page.html")
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", errors.append)
    for width, height in [(1440, 900), (390, 844)]:
        page.set_viewport_size({"width": width, "height": height})
        page.goto(f"file://{result.report}")
        page.locator(".panel .trace").last.wait_for()
        box = page.locator(".facts").bounding_box()
        assert box["y"] + box["height"] <= height and page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.inner_text("h1") == "Keep 2 runs, and stop 6" == page.title().removesuffix(" · rlscale")
    assert page.locator(".fact b").all_inner_texts()[:2] == ["$960", "$2,880"]
    assert " ".join(page.locator("#answer, .fact p").all_inner_texts()) == result.advice
    assert page.locator(".panel .tag").all_inner_texts() == ["keep to step 180"] * 2 + ["stop"] * 6
    assert page.locator("#injected").count() == 0 and MARKUP in page.inner_text("#runs")
    assert not errors and {url.partition(":")[0] for url in requests} <= {"file", "data"}


@pytest.mark.parametrize("points", [3, 12])
def test_one_runs_page_gives_its_advice_however_short_it_is(page, tmp_path, points):
    steps, scores = log(0.8).values()
    result = rlscale.fit((steps[:points], scores[:points]), cost_per_unit=4, target=0.7, report=tmp_path / "page.html")
    page.goto(f"file://{result.report}")
    page.locator("#scaling-plot .trace").first.wait_for()
    assert " ".join(page.locator("#answer, .fact p").all_inner_texts()) == result.headline()
    assert ("$240 so far" in page.inner_text(".facts")) == (points == 12)
