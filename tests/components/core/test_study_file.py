import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlscale
from rlscale import UserError
from rlscale.components.storage.study_file import as_written, as_yaml, parse_yaml, read_study
from rlscale.presets import find_study_file, preset_names

MINIMAL = "models: scratch\nenvironments: generator:arithmetic\ntiers: {unit: steps, budgets: [1, 2]}\n"


def load(tmp_path, text=MINIMAL, *overrides, encoding="utf-8"):
    (tmp_path / "my study.yaml").write_bytes(text.encode(encoding))
    return rlscale.load_study(tmp_path / "my study.yaml", overrides)


@pytest.mark.parametrize("name", preset_names())
def test_presets_load(name):
    assert rlscale.load_study(name).name == name


def test_a_minimal_file_gets_names_and_defaults(tmp_path):
    study = load(tmp_path)
    assert (study.name, study.environments[0].name, study.seeds) == ("my-study", "arithmetic", [0])


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-5", 1e-5),
        ("3E16", 3e16),
        ("010", 10),
        ("1_000", 1000),
        ("no", "no"),
        ("1:30", "1:30"),
        ("True", True),
        ("2026-01-02", "2026-01-02"),
    ],
)
def test_scalars_mean_what_they_look_like(text, value):
    parsed = parse_yaml(text, "test")
    assert parsed == value and type(parsed) is type(value)


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_any_float_survives_yaml(value):
    assert parse_yaml(repr(value), "test") == value


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_any_usual_encoding_and_line_ending(tmp_path, encoding):
    text = MINIMAL + "suites: {prompt: 'Réponds: {question}'}\n"
    assert load(tmp_path, text.replace("\n", "\r\n"), encoding=encoding) == load(tmp_path, text)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("recipes.max_new_token=3", "Did you mean 'max_new_tokens'"),
        ("recipes.learning_rate=1e-5", "Did you mean 'lr'"),
        ("lr=1e-5", "Did you mean 'recipes.lr'"),
        ("model=gpt2", "Did you mean 'models'"),
        ("tiers.budgets=[4, 4]", "must rise, but 4 follows 4"),
        ("tiers={unit: steps, first: 4, factor: 0.5, count: 2}", "must rise"),
        ("tiers={unit: steps, first: 4, factor: 1e200, count: 9}", "finite"),
        ("tiers.first=4", "all of first, factor and count"),
        ("tiers.unit=hours", "'device_hours'"),
        ("recipes.lr=fast", "valid number"),
        ("recipes.lr=true", "not true or false"),
        ("recipes.samples_per_prompt=1", "must be 2 or more"),
        ("recipes.updates_per_batch=3", "must divide"),
        ("seeds=[1, 1]", "Two seeds"),
        ("name=../up", "letters, digits"),
        ("environments.prompt=Solve it", "must contain {question}"),
        ("environments.held_out=0", "has no problems"),
        ("suites.environment=other", "choose from: arithmetic"),
        ("seeds", "is not key=value"),
        ("environments.5.limit=2", "position from 0 to 1"),
    ],
)
def test_mistakes_name_their_cause(tmp_path, override, message):
    with pytest.raises(UserError) as error:
        load(tmp_path, MINIMAL, override)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "models: other\n", 'line 4: found duplicate key "models"'),
        (MINIMAL + "format: 2\n", "Upgrade rlscale"),
        ("tiers:\n\tunit: steps\n", "spaces, not tabs"),
        ("- a\n", "not a study"),
        ("", "is empty"),
        (MINIMAL + "seeds: !!python/object/apply:os.getpid []\n", "line 4"),
        ("a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(9)), "too many"),
    ],
)
def test_broken_files_are_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, text)


def test_overrides_reach_every_item_or_the_named_one(tmp_path):
    text = MINIMAL + "recipes: [{name: a.b}, {name: c}]\n"
    study = load(tmp_path, text, "recipes.kl=0", "recipes.a.b.lr=2e-5", "recipes.1.lr=3e-5", "recipes.2.name=d")
    assert [(r.name, r.kl, r.lr) for r in study.recipes] == [("a.b", 0, 2e-5), ("c", 0, 3e-5), ("d", 0.04, 1e-6)]


def test_an_override_replaces_the_other_way_of_giving_tiers():
    assert rlscale.load_study("smoke").tiers.ladder == [16, 32, 64]
    assert rlscale.load_study("smoke", ["tiers.budgets=[1,2]"]).tiers.ladder == [1, 2]
    series = ["tiers.first=100", "tiers.factor=1.1", "tiers.count=2"]
    assert rlscale.load_study("quickstart", series).tiers.ladder == [100, 110]


def test_paths_follow_the_file_and_overrides_follow_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    text = MINIMAL.replace("generator:arithmetic", "data/a.jsonl")
    study = load(tmp_path, text, "suites.data=b.csv", "models=owner/model")
    assert study.environments[0].source == str(tmp_path / "data/a.jsonl")
    assert study.suites[0].data.source == str(tmp_path / "elsewhere/b.csv")
    assert study.models[0].source == "owner/model"


@pytest.mark.parametrize("override", ["recipes.algorithm=dapo", "recipes.lr=0.5", "grid.recipes.lr=[0.1, 0.2, 0.3]"])
def test_a_deployed_study_takes_an_override_as_its_file_would(override):
    written = as_yaml(as_written(find_study_file("sweep")))
    assert read_study(written) == rlscale.load_study("sweep")
    assert read_study(written, [override]) == rlscale.load_study("sweep", [override]) != read_study(written)


@pytest.mark.parametrize(("written", "message"), [("smoke", "holds no keys"), ("name: a\nsedes: 1", "'seeds'")])
def test_a_deployed_text_that_is_no_study_is_refused(written, message):
    with pytest.raises(UserError, match=message):
        read_study(written)


def test_no_break_spaces_are_named(tmp_path):
    (tmp_path / "a.yaml").write_text("name:\N{NO-BREAK SPACE}a\nmodels: scratch\n")
    with pytest.raises(UserError, match="no-break spaces"):
        rlscale.load_study(tmp_path / "a.yaml")
