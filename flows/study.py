"""The study flow: prepare the data, climb each arm's tiers, fit, and publish."""

from prefect import flow

from rlscale.components.config.schema import Study
from rlscale.components.study.results import StudyResult
from rlscale.flows.arm import advance_arm
from rlscale.tasks.data import build_arms, pin_model, split_problems
from rlscale.tasks.publishing import fit_curves, publish_report, track_study
from rlscale.tasks.session import open_session


@flow(name="rlscale-prepare-data", flow_run_name="Prepare data")
def prepare_data(study: Study) -> None:
    pools = split_problems(study)
    for model in study.models:
        pin_model(model)
    build_arms(study, pools)


@flow(name="rlscale-study", flow_run_name="{study.name}")
def run_study(study: Study) -> StudyResult:
    """Train every arm through its tiers, doing only the work that the store lacks."""
    with open_session(study) as session:
        prepare_data(study)
        steps = sum(advance_arm(arm.id, arm.name) for arm in session.manifest.arms)
        session.worker.close()
        result = fit_curves()
        result.report = publish_report(result)
        result.mlflow_url = track_study(result, result.report)
        result.steps_trained = steps
        result.notes = session.notes
        return result
