"""The flows that can be deployed: a whole study, and its data preparation, evaluation and report alone."""

from prefect import flow
from pydantic import PositiveFloat, PositiveInt

from rlscale.components.config.schema import Study
from rlscale.components.study.manifest import load_manifest
from rlscale.components.study.results import StudyResult
from rlscale.flows.arm import advance_arm, evaluate_new
from rlscale.flows.fan_out import for_each_arm
from rlscale.tasks.arm_run import ArmRun
from rlscale.tasks.data import build_arms, pin_model, split_problems
from rlscale.tasks.publishing import fit_curves, publish_artifacts, publish_report, track_study
from rlscale.tasks.session import open_session, session


@flow(name="rlscale-prepare-data", flow_run_name="Prepare data")
def prepare_data(study: Study, stop_if_changed: bool = False) -> None:
    """Read, clean, split and tokenise a study's problems, and lock them in its store."""
    with open_session(study):
        pools = split_problems(study)
        for model in study.models:
            pin_model(model)
        build_arms(study, pools, stop_if_changed)


@flow(name="rlscale-study", flow_run_name="{study.name}")
def run_study(
    study: Study,
    max_tiers: PositiveInt | None = None,
    max_device_hours: PositiveFloat | None = None,
    stop_if_changed: bool = False,
) -> StudyResult:
    """Train every arm through its tiers, doing only the work that the store lacks.

    Args:
        study: The study, as in a study file.
        max_tiers: Stop once every arm is this many tiers past the one that is furthest behind.
        max_device_hours: Pause after about this much device time.
        stop_if_changed: Fail, instead of starting a new arm, if a setting or the data has changed.
    """
    with open_session(study) as opened:
        opened.most_device_hours = max_device_hours
        prepare_data(study, stop_if_changed)
        last = len(study.tiers.ladder)
        if max_tiers:
            done = (ArmRun(arm.id).tiers_done() for arm in opened.manifest.arms)
            last = min(last, min(done) + max_tiers)
        # On a budget of time, tier by tier, so that the arms stay comparable.
        stages = range(1, last + 1) if max_device_hours else [last]
        steps = sum(sum(for_each_arm(advance_arm, tiers)) for tiers in stages)
        return _publish(steps)


@flow(name="rlscale-evaluate", flow_run_name="Evaluate {study.name}")
def evaluate_study(study: Study) -> StudyResult:
    """Score the stored checkpoints on any suite that they lack, and publish. Nothing trains."""
    with open_session(study):
        prepare_data(study, stop_if_changed=True)
        for_each_arm(lambda arm_id: evaluate_new(ArmRun(arm_id)))
        return _publish(0)


@flow(name="rlscale-report", flow_run_name="Report on {study.name}")
def report_study(study: Study) -> StudyResult:
    """Fit the curves again from the store, and publish. No model is loaded."""
    with open_session(study) as opened:
        opened.prepared = load_manifest(opened.store)
        return _publish(0)


def _publish(steps_trained: int) -> StudyResult:
    session().worker.close()
    result = fit_curves()
    result.report = publish_report(result)
    result.mlflow_url = track_study(result, result.report)
    result.steps_trained = steps_trained
    result.notes = session().notes
    publish_artifacts(result)
    return result
