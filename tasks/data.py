"""Data preparation."""

from prefect import task
from prefect.cache_policies import NO_CACHE

from rlscale.components.config.schema import Model, Study
from rlscale.components.models.locking import lock_model
from rlscale.components.study.changes import register
from rlscale.components.study.plan import memory_warnings
from rlscale.components.study.prepare import Pool, prepare_arms, prepare_pools
from rlscale.tasks.session import session


# Finished work is skipped by its content's name in the store. Prefect's cache keys vary between processes.
@task(name="Clean and split problems", task_run_name="Clean and split problems", cache_policy=NO_CACHE)
def split_problems(study: Study) -> list[Pool]:
    session().display.begin("Reading problems")
    return prepare_pools(session().store, study)


@task(name="Pin model", task_run_name="Pin {model.name}", cache_policy=NO_CACHE)
def pin_model(model: Model) -> None:
    session().display.begin(f"Finding {model.name}")
    lock_model(session().store, model)


@task(name="Build prompts and arms", task_run_name="Build prompts and arms", cache_policy=NO_CACHE)
def build_arms(study: Study, pools: list[Pool], stop_if_changed: bool) -> None:
    run = session()
    run.display.begin("Building prompts")
    run.prepared = prepare_arms(run.store, study, pools)
    for note in run.manifest.data:
        run.say(note.sentence())
    for change in register(run.store, run.manifest, stop_if_changed=stop_if_changed) + memory_warnings(run.manifest):
        run.note(change)
