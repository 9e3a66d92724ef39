"""The tasks that prepare a study's data and arms."""

from prefect import task
from prefect.cache_policies import NO_CACHE

from rlscale.components.core.settings.schema import Model, Study
from rlscale.components.environments.pools import Pool, prepare_pools
from rlscale.components.models.locking import lock_model
from rlscale.components.storage.manifest import MANIFEST_KEY, Manifest, register
from rlscale.components.storage.store import Store
from rlscale.components.study.preparing.checks import check_verifiers, require_passed
from rlscale.components.study.preparing.memory import memory_warnings
from rlscale.components.study.preparing.prepare import prepare_arms
from rlscale.components.study.preparing.preview import short_suites, unfilled_placeholders
from rlscale.components.study.preparing.replays import require_same_servers
from rlscale.components.system.display import Display


# Finished work is skipped by its content's name in the store. Prefect's cache keys vary between processes.
@task(name="Clean and split problems", task_run_name="Clean and split problems", cache_policy=NO_CACHE)
def split_problems(store: Store, display: Display, study: Study) -> list[Pool]:
    display.begin("Reading problems")
    return prepare_pools(store, study)


@task(name="Pin model", task_run_name="Pin {model.name}", cache_policy=NO_CACHE)
def pin_model(store: Store, display: Display, model: Model) -> None:
    display.begin(f"Finding {model.name}")
    lock_model(store, model)


@task(name="Build prompts and arms", task_run_name="Build prompts and arms", cache_policy=NO_CACHE)
def build_arms(store: Store, display: Display, study: Study, pools: list[Pool], stop_if_changed: bool) -> Manifest:
    display.begin("Building prompts")
    manifest = prepare_arms(store, study, pools)
    last_run = store.find(MANIFEST_KEY, Manifest)
    for note in (each for each in manifest.data if not last_run or each not in last_run.data):
        display.say(note.sentence())
    require_same_servers(store, manifest)
    display.begin("Checking the verifiers")
    checks = check_verifiers(store, manifest, pools)
    require_passed(store, manifest, checks)
    warnings = unfilled_placeholders(pools) + short_suites(manifest)
    warnings += [warning for check in checks for warning in check.warnings()]
    changes = register(store, manifest, stop_if_changed=stop_if_changed)
    for sentence in [*map(str, store.replaced.values()), *changes, *warnings, *memory_warnings(manifest)]:
        display.note(sentence)
    return manifest
