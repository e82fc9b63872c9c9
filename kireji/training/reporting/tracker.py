"""Sends a run's numbers, pictures and tables to Weights & Biases."""

import operator
import queue
import re
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kireji.common.console import log
from kireji.common.errors import brief
from kireji.training.evaluation import Scores
from kireji.training.experiment import Experiment
from kireji.training.reporting import privacy, wandb_run
from kireji.training.reporting.wandb_media import confusion, per_class, pictures, worst_cases
from kireji.training.workdir import artifacts
from kireji.training.workdir.history import History, Minutes, Row
from kireji.training.workdir.layout import Workdir
from kireji.training.workdir.manifest import Manifest

Job = Callable[[Any], None]
"""Something to do with the W&B run."""
Media = Callable[[Scores, Sequence[str]], dict[str, Any]]

_SUMMARY_SECONDS, _UPLOAD_SECONDS = 15, 1800


class Tracker:
    """Logs to W&B from a thread of its own, so that neither its failure nor its delay reaches training."""

    def __init__(self, experiment: Experiment, workdir: Path, run_id: str, manifest: Manifest | None = None) -> None:
        self.experiment, self.workdir, self.run_id, self._manifest = experiment, workdir, run_id, manifest
        self._timed = Minutes(experiment.train.batch_size)
        self._jobs: queue.SimpleQueue[Job | int] = queue.SimpleQueue()
        """Jobs, and last the exit status."""
        self._thread = threading.Thread(target=self._work, name="wandb", daemon=True)
        self._failed: set[Media] = set()

    def start(self) -> None:
        """Starts the thread. Call it once `metrics.jsonl` is cut back to the step that training starts from."""
        if wandb_run.is_off(self.experiment.wandb):
            return
        self._private = privacy.is_private(self.experiment)
        self._classes = privacy.class_names(self.experiment, self._private)
        earlier = History(Workdir(self.workdir)).rows
        self._jobs.put(lambda run: self._catch_up(run, earlier))
        self._jobs.put(self._record_lineage)
        self._thread.start()

    def log(self, row: Row, scores: Scores | None = None) -> None:
        def job(run: Any) -> None:
            if scores:
                self._attach(run, pictures, scores)
            # No `step=`: W&B drops one below any that it has seen, and a resume can go back.
            run.log(self._renamed(self._timed(row)))

        self._submit(job)

    def configure(self, keys: dict[str, int]) -> None:
        """Updates keys of the run's config."""
        self._submit(lambda run: run.config.update(keys, allow_val_change=True))

    def show(self, scores: Scores) -> None:
        """Adds the pictures to the next row."""
        self._submit(lambda run: self._attach(run, pictures, scores))

    def alert(self, text: str) -> None:
        self._submit(lambda run: run.alert("A run has diverged", f"{run.name}: {text}", "ERROR"))

    def log_weights(self, write: Callable[[Path], None], summary: Row) -> None:
        """Logs what `write` puts into a folder as a new version of the experiment's artifact."""

        def job(run: Any) -> None:
            import wandb

            metadata = self._renamed({key: value for key, value in summary.items() if key.count("/") == 1})
            artifact = wandb.Artifact(
                re.sub(r"[^\w.-]", "-", self.experiment.name, flags=re.ASCII), "model", metadata=metadata
            )
            with tempfile.TemporaryDirectory(dir=Workdir(self.workdir).wandb) as temporary:
                write(folder := Path(temporary))
                if self._private:
                    privacy.anonymize(Workdir(folder), self.experiment)
                # The client uploads each file's local path, so it must send its own copies, not these.
                for file in sorted(filter(Path.is_file, folder.rglob("*"))):
                    artifact.add_file(str(file), file.relative_to(folder).as_posix(), skip_cache=True)
            run.log_artifact(artifact, aliases=["latest", f"run-{run.id}"])
            if not run.offline:
                log.info("Artifact:   %s%s", artifacts.SCHEME, artifact.wait().qualified_name)

        self._submit(_or_warning(job, "log the weights"))

    def _record_lineage(self, run: Any) -> None:
        names = [self.experiment.model.pretrained, *self.experiment.objective.teachers().values()]
        for name in (name.removeprefix(artifacts.SCHEME) for name in names if artifacts.is_artifact(name)):
            if not run.offline:  # An offline run has the name only in its config.
                _or_warning(operator.methodcaller("use_artifact", name), f"record the use of {name}")(run)

    def summarize(self, summary: Row, scores: list[Scores]) -> None:
        """Ends the W&B run, and waits a little for it: a run that is marked finished is never sent again."""

        def job(run: Any) -> None:
            intervals = summary.get("intervals", {}).items()
            ends = {
                f"{key}_{end}": value
                for key, pair in intervals
                for end, value in zip(("low", "high"), pair, strict=True)
            }
            run.summary.update(self._renamed(summary) | ends)
            for split in scores:
                for media in (pictures, worst_cases, per_class, confusion):
                    self._attach(run, media, split)
            run.log({"step": summary["steps"]})

        self._submit(job)
        self._finish(0, _UPLOAD_SECONDS if self.experiment.wandb.artifact else _SUMMARY_SECONDS)

    def close(self, status: int, seconds: float) -> None:
        self._finish(status, seconds)
        if self._thread.is_alive():
            log.warning(
                "W&B did not finish within %.0f s. `wandb sync --include-online` can send what is in %s.",
                seconds,
                Workdir(self.workdir).wandb,
            )

    def _submit(self, job: Job) -> None:
        if self._thread.is_alive():
            self._jobs.put(job)

    def _finish(self, status: int, seconds: float) -> None:
        if self._thread.is_alive():
            self._jobs.put(status)
            self._thread.join(seconds)

    def _work(self) -> None:
        try:
            run = wandb_run.open_run(self.experiment, self.workdir, self.run_id, self._private, self._manifest)
            if run is None:
                return
            earlier = wandb_run.Record.read(Workdir(self.workdir))
            self._record = wandb_run.Record(
                run.entity or None, run.project, not run.offline, earlier.media if earlier else []
            )
            self._record.write(Workdir(self.workdir))
            while callable(job := self._jobs.get()):
                job(run)
            run.finish(job)
        except Exception as error:
            log.warning("W&B failed (%s). Training goes on, and metrics.jsonl has every number.", brief(error))

    def _catch_up(self, run: Any, earlier: list[Row]) -> None:
        """Sends the rows that a kill caught between `metrics.jsonl` and W&B."""
        held = wandb_run.repair_logs(run, self.workdir)
        for row in map(self._timed, earlier):
            if row["step"] > held:
                run.log(self._renamed(row))

    def _renamed(self, row: Row) -> Row:
        """Returns a row whose scores by class, such as `valid/dice/NAME`, name the classes as W&B shows them."""
        shown = dict(zip(self.experiment.data.class_names(), self._classes, strict=True))
        parts = {key: key.split("/", 2) for key in row}
        return {"/".join([*path[:2], *(shown.get(n, n) for n in path[2:])]): row[key] for key, path in parts.items()}

    def _attach(self, run: Any, media: Media, scores: Scores) -> None:
        """Adds pictures or a table to the next row. If they fail, the numbers still go."""
        if self._private and media not in (per_class, confusion):
            return
        try:
            if values := media(scores, self._classes):
                run.log(values, commit=False)
                if media in (pictures, worst_cases) and (new := values.keys() - self._record.media):
                    self._record.media += sorted(key for key in new if isinstance(values[key], list))
                    self._record.write(Workdir(self.workdir))
        except Exception as error:
            if media not in self._failed:
                log.warning("W&B could not take %s/%s (%s).", scores.split, media.__name__, brief(error))
            self._failed.add(media)


def _or_warning(job: Job, purpose: str) -> Job:
    """Keeps a job's failure from costing the jobs behind it."""

    def attempt(run: Any) -> None:
        try:
            job(run)
        except Exception as error:
            log.warning("W&B could not %s (%s).", purpose, brief(error))

    return attempt
