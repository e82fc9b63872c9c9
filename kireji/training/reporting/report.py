"""Where the loop's results go: the workdir, the terminal, pictures and W&B. Only host 0 reports."""

from typing import Any

import numpy as np

from kireji.training.evaluation import Scores
from kireji.training.experiment import Experiment
from kireji.training.reporting.pictures import save_album, save_sheet
from kireji.training.reporting.terminal import Terminal
from kireji.training.reporting.tracker import Tracker
from kireji.training.reporting.training_pictures import as_pictures
from kireji.training.state import State
from kireji.training.workdir.history import Row
from kireji.training.workdir.keeper import Keeper


class Listener:
    """What a run tells its host. The other hosts than 0 do nothing with it."""

    def advance(self, step: int, loss: float) -> None:
        """A step has finished."""

    def save(self, state: State, sums: dict[str, Any]) -> None:
        """A checkpoint is due. `sums` are those of the unfinished log line."""

    def draw(self, step: int, arrays: dict[str, np.ndarray]) -> None:
        """The objective has pictures of a step that is about to be logged."""

    def write(self, row: Row, scores: Scores | None) -> None:
        """A step is logged."""

    def evaluations_since_best(self) -> int:
        return 0

    def settle(self) -> None:
        """Returns once any checkpoint under way is on the disk."""

    def conclude(self, summary: Row, scores: list[Scores]) -> None:
        """The run is complete."""

    def close(self, status: int) -> None:
        """The run ends with this exit status."""


class Report(Listener):
    def __init__(self, experiment: Experiment, keeper: Keeper) -> None:
        self._source, self._class_names, self._keeper = experiment.data, experiment.data.class_names(), keeper
        self._tracker = Tracker(experiment, keeper.workdir.path, keeper.manifest.run_id)
        self._tracker.start()
        self._terminal = Terminal(experiment, keeper.start, keeper.manifest.total_steps)

    def advance(self, step: int, loss: float) -> None:
        self._terminal.advance(loss)
        self._keeper.settle_if_saved()

    def save(self, state: State, sums: dict[str, Any]) -> None:
        self._keeper.save(state, sums)

    def draw(self, step: int, arrays: dict[str, np.ndarray]) -> None:
        pictures = as_pictures(arrays, self._source)
        save_sheet(pictures, self._class_names, self._keeper.workdir.sheet("train", step))
        self._tracker.show(Scores("train", {}, None, pictures))

    def write(self, row: Row, scores: Scores | None) -> None:
        self._keeper.log(row)
        self._tracker.log(row, scores)
        if scores:
            save_sheet(scores.pictures, self._class_names, self._keeper.workdir.sheet(scores.split, row["step"]))
        self._terminal.write(row)

    def evaluations_since_best(self) -> int:
        return self._keeper.evaluations_since_best()

    def settle(self) -> None:
        self._keeper.settle()

    def conclude(self, summary: Row, scores: list[Scores]) -> None:
        for split in scores:
            save_sheet(split.pictures, self._class_names, self._keeper.workdir.sheet(split.split))
            self._write_evidence(split)
        self._tracker.summarize(summary, scores)
        self._keeper.finish(summary)

    def _write_evidence(self, scores: Scores) -> None:
        workdir, split, evidence = self._keeper.workdir, scores.split, scores.evidence
        assert evidence
        evidence.write(workdir.evidence(split), {key.partition("/")[2]: value for key, value in scores.metrics.items()})
        evidence.write_table(workdir.examples_table(split))
        save_sheet(scores.worst, self._class_names, workdir.worst_sheet(split))
        if (mistakes := evidence.mistakes()) is not None:
            evidence.write_table(workdir.mistakes_table(split), mistakes)
        if split == "valid":
            save_album(scores.album, workdir.album)

    def close(self, status: int) -> None:
        self._terminal.close()
        self._tracker.close(status, 120 if status == 0 else 10)
