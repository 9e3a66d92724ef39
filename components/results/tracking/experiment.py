"""The one writer of MLflow's runs. A run is found again by its key, so every call can be repeated."""

import json
import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from mlflow.entities import DatasetInput, Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from rlscale.components.results.analyses.section import Table
from rlscale.components.results.tracking.connection import (
    every_page,
    experiment_name,
    link_to_view,
    open_client,
    tracking_uri,
)
from rlscale.components.runtime.services import local_mlflow_uri
from rlscale.components.system.home import home_folder
from rlscale.components.system.scratch import scratch_folder

NOTE_TAG, KEY_TAG, SYNCED_TAG = "mlflow.note.content", "rlscale.key", "rlscale.synced"
_REFUSED_IN_A_NAME = re.compile(r"[^\w ./:-]|\.(?=[./]|$)|^/|/$|/(?=/)")
_LONGEST_TAG = 8000


@dataclass(frozen=True)
class Run:
    """All that MLflow shows of an arm, an imported log or a study."""

    status: str
    tags: Mapping[str, str]
    settings: Mapping[str, object] = field(default_factory=dict)
    history: Iterable[Metric] = ()
    """Metrics that only ever grow at their end."""
    scores: Iterable[Metric] = ()
    """Metrics that may gain a value at any step."""
    fit: Mapping[str, float] = field(default_factory=dict)
    """The metrics under `fit/` that hold at `last_step`."""
    last_step: int = 0
    device_hours: float = 0.0
    """MLflow shows this as the run's duration, which would otherwise be the time that it took to write."""
    datasets: Sequence[DatasetInput] = ()
    files: Mapping[str, bytes | Table] = field(default_factory=dict)


class Experiment:
    def __init__(self, name: str) -> None:
        self.client, name = open_client(), experiment_name(name)
        if self.client.get_experiment_by_name(name) is None:
            # MLflow's own default is relative to the working folder.
            is_ours = tracking_uri() == local_mlflow_uri()
            location = (home_folder("mlflow", "artifacts") / name).as_uri() if is_ours else None
            # Another run may be creating it too.
            with suppress(MlflowException):
                self.client.create_experiment(name, location, {"mlflow.experimentKind": "custom_model_development"})
        found = self.client.get_experiment_by_name(name)
        self.id = str(found.experiment_id)
        if found.lifecycle_stage == "deleted":
            # A deleted experiment keeps its name, so no new one can be made.
            self.client.restore_experiment(self.id)

    def search(self, query: str) -> Iterator[Any]:
        return every_page(self.client.search_runs, [self.id], query)

    def open_run(self, key: str, name: str, tags: Mapping[str, str]) -> Any:
        def oldest() -> list[Any]:
            query = f"tags.`{KEY_TAG}` = '{key}'"
            return list(self.client.search_runs([self.id], query, max_results=1, order_by=["start_time ASC"]))

        if found := oldest():
            return found[0]
        created = self.client.create_run(self.id, tags={KEY_TAG: key, **tags}, run_name=name)
        # If two runs both got here, the later one gives way.
        [first] = oldest()
        if first.info.run_id != created.info.run_id:
            self.client.delete_run(created.info.run_id)
        return first

    def write(self, found: Any, run: Run, state: str) -> None:
        """Add to one of MLflow's runs what it lacks, and note in SYNCED_TAG the state that it then shows."""
        client, run_id = self.client, found.info.run_id
        # MLflow refuses some characters in a name, which one from another tool may hold.
        settings = {_REFUSED_IN_A_NAME.sub("_", name)[:250]: value for name, value in run.settings.items()}
        lacking = {name: value for name, value in settings.items() if name not in found.data.params}
        client.log_batch(
            run_id, params=[Param(name, str(value)) for name, value in lacking.items() if value is not None]
        )
        if run.datasets and not (found.inputs and found.inputs.dataset_inputs):
            client.log_inputs(run_id, run.datasets)

        last_steps = {metric.key: metric.step for metric in found.data.to_proto().metrics}
        self._log(run_id, (each for each in run.history if each.step > last_steps.get(each.key, -math.inf)))
        self.log_new(found, run.scores)
        # A metric cannot be deleted, so one that no longer holds is given no number as its latest value.
        held = {name: value for name, value in found.data.metrics.items() if name.startswith("fit/")}
        withdrawn = {name: math.nan for name, value in held.items() if not math.isnan(value)}
        changed = {name: value for name, value in {**withdrawn, **run.fit}.items() if value != held.get(name)}
        self._log(run_id, metrics_at(changed, run.last_step, time.time()))

        tags = {**run.tags, **self._upload(run_id, run.files), SYNCED_TAG: state}
        tags[NOTE_TAG] = f"{link_to_view(self.id)}\n\n{tags[NOTE_TAG]}".strip()
        if run.status in ("RUNNING", "SCHEDULED"):
            client.update_run(run_id, status=run.status)
        else:
            client.set_terminated(run_id, run.status, found.info.start_time + round(3.6e6 * run.device_hours))
        # Written last, so that a sync cut short is done again.
        client.log_batch(run_id, tags=[RunTag(name, value[:_LONGEST_TAG]) for name, value in tags.items()])

    def log_new(self, found: Any, metrics: Iterable[Metric]) -> None:
        """Log the values for whose name and step a run has none yet."""
        unique = {(metric.key, metric.step): metric for metric in metrics}
        logged = {
            (name, point.step)
            for name in {name for name, _ in unique} & set(found.data.metrics)
            for point in self.client.get_metric_history(found.info.run_id, name)
        }
        self._log(found.info.run_id, (metric for key, metric in unique.items() if key not in logged))

    def _log(self, run_id: str, metrics: Iterable[Metric]) -> None:
        remaining = iter(metrics)
        while batch := list(islice(remaining, 1000)):
            self.client.log_batch(run_id, metrics=batch)

    def _upload(self, run_id: str, files: Mapping[str, bytes | Table]) -> dict[str, str]:
        """Upload a run's files, and return the tag that makes MLflow show those that are tables as such."""
        if not files:
            return {}
        with scratch_folder() as folder:
            for name, content in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(_as_json(content) if isinstance(content, Table) else content)
            self.client.log_artifacts(run_id, str(folder))
        tables = [{"path": name, "type": "table"} for name, content in files.items() if isinstance(content, Table)]
        while len(json.dumps(tables)) > _LONGEST_TAG:
            tables.pop()
        return {"mlflow.loggedArtifacts": json.dumps(tables)}


def _as_json(table: Table) -> bytes:
    columns = [heading or f"column {number}" for number, heading in enumerate(table.headings, 1)]
    return json.dumps({"columns": columns, "data": table.rows}).encode()


def metrics_at(values: Mapping[str, float], step: int, time: float) -> list[Metric]:
    # With the stored time, sending a point again changes nothing.
    return [Metric(name, float(value), int(time * 1000), step) for name, value in values.items()]
