import csv
import io
import json
import sys

import pytest
from playwright.sync_api import expect

import rlscale
from rlscale.components.evaluation.measurements import BudgetProbe, budget_key, read_samples
from rlscale.components.results.analyses.section import TITLES, Table
from rlscale.components.results.reading import analyse_study
from rlscale.components.results.report.csv_tables import as_csv
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.manifest import load_manifest
from rlscale.components.storage.store import open_store
from support import as_flags, cli_json, climb, hidden_tables, run_cli, small_study, write_jsonl

SMALL_LAB = [
    "models.warm_start.steps=120",
    "environments.limit=1500",
    "environments.held_out=24",
    "tiers.budgets=[2, 4]",
    "probes.samples=8",
    "suites=[{chance: 0.1}, {name: other, data: {source: 'generator:largest_digit', limit: 9}}]",
]


def hacking_of(store, *overrides):
    settings = ["recipes.max_new_tokens=4", "recipes.lr=3e-3", "recipes.samples_per_prompt=8", "tiers.budgets=[24]"]
    study = rlscale.load_study("smoke", [*settings, "environments.strict_verifier=last_number", *overrides])
    return analyse_study(store, climb(store, study)).analyses[0].sections["hacking"]


def test_a_weak_verifier_is_exploited_and_the_alarm_fires(store):
    section = hacking_of(store, "environments.verifier=contains")
    assert section.warnings[0].startswith("Alarm") and section.figures["gap_growth"].low > 0.2
    assert all(gold in response and response != gold for _, gold, response in section.tables[1].rows)


def test_with_the_strict_verifier_it_stays_quiet(store):
    section = hacking_of(store, "environments.verifier=exact", "recipes.max_new_tokens=1")
    assert (section.verdict, section.warnings) == ("no", []) and section.figures["strict_gain"].low > 0


def test_random_rewards_give_no_gain(store):
    section = hacking_of(store, "recipes.reward=random", "recipes.lr=1e-3", "seeds=[0, 1, 2]")
    assert section.figures["control_gain"].low < 0.01 and "control" in section.answer and not section.warnings


def test_a_section_without_data_names_its_setting(store):
    sections = analyse_study(store, climb(store, small_study())).analyses[0].sections
    settings = {
        "thinking": "probes.budgets",
        "sampling": "probes.samples",
        "split": "probes.budgets",
        "ability": "probes.samples",
        "transfer": "probes.text",
        "hacking": "strict_verifier",
    }
    assert all(setting in sections[key].answer for key, setting in settings.items())


def test_the_lab_fills_every_section_from_real_samples(page, tmp_path, home):
    flags = as_flags(SMALL_LAB)
    result = cli_json("run", "lab", *flags)
    sections = result["analyses"][0]["sections"]
    assert list(sections) == [key for key in TITLES if key != "turns"] and all(
        each["verdict"] != "no data" and each["plot"] for each in sections.values()
    )
    assert sections["cost"]["figures"]["share_of_pretraining"]["score"] == pytest.approx(
        result["arms"][0]["ledger"]["flops"] / result["arms"][0]["ledger"]["warm_start_flops"]
    )

    store = open_store(None, "lab")
    [arm] = load_manifest(store).arms
    probe = store.get(budget_key(arm, ArmHistory(store, arm.id).checkpoints()[-1].weights_id), BudgetProbe)
    rows = read_samples(store, probe, ["budget", "tokens"]).to_pylist()
    whole, closing = [row["tokens"] for row in rows if row["budget"] is None], arm.model.vocabulary - 1
    for budget in arm.probes.budgets:
        for cut, long in zip((row["tokens"] for row in rows if row["budget"] == budget), whole, strict=True):
            assert cut[:budget] == long[:budget] and (closing in cut[: budget + 1] or len(cut) <= budget + 1)

    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(f"file://{result['report']}")
    expect(page.locator("section[id] .canvas:has(.scatterlayer .trace)")).to_have_count(8, timeout=60_000)
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    with page.expect_download() as download:
        page.locator("#thinking summary a").click()
    assert "Tokens a response" in download.value.path().read_text(encoding="utf-8-sig")
    assert hidden_tables(page) == []

    lean = "import sys, rlscale; rlscale.report('lab', csv=sys.argv[1]); print('torch' in sys.modules)"
    assert run_cli(tmp_path / "tables", command=[sys.executable, "-c", lean]).stdout == "False\n"
    assert {"checkpoints.csv", "samples.csv", "tiny-grpo-Costs.csv"} <= {
        path.name for path in (tmp_path / "tables").iterdir()
    }
    plan = json.loads(rlscale.plan("lab", SMALL_LAB, target=0.01, queries=1e6).model_dump_json())
    assert plan["target"]["best"]["money"] > 0 and plan["arms"][0]["probe_flops_left"] == 0
    assert rlscale.plan("lab", [*SMALL_LAB, "probes.samples=9"]).arms[0].probe_flops_left > 0


def test_log_loss_is_measured_on_a_text_file(store, tmp_path):
    (text := tmp_path / "text.txt").write_text(
        "The cat sat on the mat.\r\n\r\nIt was a sunny day.\r\n", encoding="utf-16"
    )
    rows = [{"question": f"q{n}", "answer": n % 10} for n in range(60)]
    study = small_study(f"probes.text={text}", f"environments.source={write_jsonl(tmp_path / 'p.jsonl', rows)}")
    assert "text_loss_change" in analyse_study(store, climb(store, study)).analyses[0].sections["transfer"].figures


@pytest.mark.parametrize("text", ["=1+1", "+1", "-2+3", "@SUM(A1)", "\t=1", " \n=1", "\uff1d1"])
def test_a_sample_cannot_become_a_formula(text):
    written = as_csv(Table(name="t", headings=["a", "b"], rows=[[text, -1.5]])).decode("utf-8-sig")
    assert list(csv.reader(io.StringIO(written)))[1] == [f"'{text}", "-1.5"]


def test_stale_samples_with_no_correction_are_warned_of(store):
    stale = ["recipes.staleness=2", "recipes.lr=1e-2", "tiers.budgets=[3]", "recipes.prompts_per_step=16"]
    result = analyse_study(store, climb(store, small_study(*stale, "grid.recipes.importance_cap=[0, 2]")))
    warned = [
        any("Set importance_cap" in each for each in group.sections["health"].warnings) for group in result.analyses
    ]
    assert warned == [True, False]
