import re

import pytest

from rlscale.components.results.reading import analyse_study
from rlscale.components.results.report import charts, csv_tables
from rlscale.components.results.report.html import write_report
from rlscale.components.storage.store import store_at
from scripted import Script, following, no_worker
from support import SMALL, climb, hidden_tables, small_study, wait_for, write_jsonl

MARKUP = "<script>document.title='run'</script><img src=x><b id=injected>"
TRACES = "each => each.data.map(({name, x, y, mode, visible, line}) => ({name, x, y, mode, visible, dash: line?.dash}))"


@pytest.fixture(scope="module")
def two_recipes(tmp_path_factory):
    store = store_at(str(tmp_path_factory.mktemp("store")))
    learns = "recipes={prompts_per_step: 16, max_new_tokens: 1, kl: 0}", "grid={recipes.lr: [1e-3, 3e-3]}"
    rest = "environments.held_out=96", "tiers.budgets=[12, 20]", "checkpoints.per_doubling=2", "prices.gpu_hour=3"
    manifest = climb(store, small_study(*SMALL, *learns, *rest))
    result = analyse_study(store, manifest)
    return result, f"file://{write_report(store, manifest, result)}"


@pytest.mark.parametrize("size", [(1440, 900), (390, 844)])
def test_the_first_screen_holds_the_answer_a_plot_and_the_next_step(two_recipes, page, size):
    result, address = two_recipes
    page.set_viewport_size({"width": size[0], "height": size[1]})
    page.goto(address)
    page.locator("#scaling-plot .trace").first.wait_for()

    assert page.inner_text("#answer") == result.answer and result.best in result.answer
    assert str(result.spending.next_tier.cost) in page.inner_text("#next-step")
    boxes = [page.locator(part).bounding_box() for part in ("#answer", "#scaling-plot", "#next-step")]
    assert all(box["y"] + box["height"] <= size[1] for box in boxes)
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= size[0]
    assert result.comparison.advice in page.inner_text("#comparison")


def test_what_has_no_data_is_one_list_that_names_the_settings(two_recipes, page):
    page.goto(two_recipes[1])
    assert "No data" not in page.text_content("body") and page.locator("#thinking, #transfer").count() == 0
    named = page.locator("#not-measured code").all_inner_texts()
    assert {"probes.budgets", "probes.samples", "probes.text", "strict_verifier"} <= set(named)
    assert min(page.locator("section").evaluate_all("all => all.map(each => each.children.length)")) > 1


def test_curves_can_be_hovered_hidden_and_drawn_against_each_unit(two_recipes, page):
    (result, address), chart = two_recipes, page.locator("#scaling-plot .canvas")
    best = result.best_arm
    page.goto(address)
    chart.locator(".trace .point").nth(len(best.curve) - 2).hover(force=True)
    chart.locator(".hovertext", has_text=f"Step 20 scores {best.curve[-1]}").wait_for()

    chart.locator(".legendtoggle").nth(1).click()
    wait_for(lambda: any(each["visible"] == "legendonly" for each in chart.evaluate(TRACES)), 60)
    for button, field in {"Tokens": "tokens", "Hours": "device_hours", "Money": "money", "FLOPs": "flops"}.items():
        page.locator("#scaling-plot").get_by_role("button", name=button).click()
        traces = chart.evaluate(TRACES)
        assert {each["name"] for each in traces if each["visible"] is True} == {best.name_without_seed}
        assert traces[0]["x"] == [getattr(point, field) for point in best.curve[1:]]
        forecast = next(each for each in traces if each.get("dash") == "dash")
        assert forecast["x"][0] == pytest.approx(traces[0]["x"][-1]) and forecast["y"][-1] == best.outlook[-1].score
    assert best.curve[-1].money == pytest.approx(3 * best.curve[-1].device_hours)


def test_the_report_works_offline_and_shows_text_as_text(store, tmp_path, page):
    rows = [{"question": f"{MARKUP} {n}", "answer": n % 10} for n in range(40)]
    source = write_jsonl(tmp_path / "p.jsonl", rows)
    manifest = climb(store, small_study(f"environments.source={source}", f"environments.system={MARKUP}"))
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(f"file://{write_report(store, manifest, analyse_study(store, manifest))}")
    page.locator("#scaling-plot .trace").first.wait_for(state="attached")
    page.get_by_text("What the model wrote").click()

    assert MARKUP in page.inner_text("body") and page.locator("#injected").count() == 0 and page.title() != "run"
    assert [url for url in requests if not url.startswith("data:")] == [page.url] and complaints == []
    assert page.get_by_role("button", name="Money").get_attribute("title") == "Set prices.gpu_hour to see money."


def test_on_a_phone_no_column_is_out_of_sight_and_the_samples_say_whose_answer_is_whose(two_recipes, page):
    page.set_viewport_size({"width": 390, "height": 844})
    page.goto(two_recipes[1])
    assert hidden_tables(page) == []
    headings = page.locator("details:has(> summary:text('What the model wrote')) tbody tr").first.locator("td")
    assert headings.evaluate_all("all => all.map(each => each.dataset.heading)")[2:4] == [
        "The model's response",
        "The right answer",
    ]
    assert page.get_by_role("heading", name="Have the forecasts held?").is_visible()
    assert "$" in page.inner_text("#next-step") and not re.search(r"\$[\d.]+e", page.inner_text("body"))


def test_a_response_of_only_spaces_is_said_to_be_that(store, monkeypatch, page):
    manifest = climb(store, small_study("tiers.budgets=[1]"))
    monkeypatch.setattr(csv_tables, "_response", lambda row: "  ")
    page.goto(f"file://{write_report(store, manifest, analyse_study(store, manifest))}")
    page.get_by_text("What the model wrote").click()
    assert page.get_by_text("only white space").first.is_visible()


def test_a_budgeted_sweep_says_which_recipe_goes_on_and_names_its_best_curves(start, monkeypatch, page):
    scripts = {"a": Script(0.9, collapses_at=6), "b": Script(0.8), "c": Script(0.3), "d": Script(0.15)}
    monkeypatch.setattr(charts, "COLOURS", charts.COLOURS[:3])
    with following(scripts):
        run = start("seeds=[0]", "budget.flops=1e15")
        run.train(no_worker)
        result = analyse_study(run.store, run.manifest)
        page.goto(f"file://{write_report(run.store, run.manifest, result)}")

    assert "parked" in {arm.status for arm in result.arms}
    assert result.decisions[-1].answer in page.inner_text("#comparison")
    page.locator("#scaling-plot .legendtext").first.wait_for()
    legend = page.locator("#scaling-plot .legendtext").all_text_contents()
    assert legend == ["scratch/b", "scratch/c", "scratch/d", "Collapsed arms"]
