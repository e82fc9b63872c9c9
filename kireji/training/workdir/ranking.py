"""Which checkpoints are the best. Two scores rank together only if they were measured alike."""

import json
import math
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from kireji.common.files import write_atomically
from kireji.training.workdir.history import History, Row, validation
from kireji.training.workdir.layout import Workdir
from kireji.training.workdir.manifest import Manifest


class Aim(NamedTuple):
    metric: str
    goal: str
    """maximize or minimize."""

    def rank(self, step: int, metrics: Row) -> tuple[float, int]:
        """A sort key: the best first, a missing score last. Of equals, the later has trained more and wins."""
        if (value := metrics.get(self.metric)) is None:
            return math.inf, -step
        return (value if self.goal == "minimize" else -value), -step


@dataclass(frozen=True)
class Score:
    """One evaluation of one checkpoint."""

    conditions: str
    """A hash of the data, and of every setting that can change a score."""
    metric: str
    goal: str
    """What the run was selecting by at the time."""
    metrics: Row

    @property
    def measure(self) -> tuple[str, int]:
        """A value that is equal for scores that were measured alike."""
        return self.conditions, self.metrics.get("valid/examples", 0)


@dataclass(frozen=True)
class Note:
    """What is known of a checkpoint."""

    scores: list[Score] = field(default_factory=list)
    doubtful: bool = False
    """Whether it may have had scores that are lost. It is then kept until it has been scored again."""

    def write(self, workdir: Workdir, step: int) -> None:
        write_atomically(workdir.note(step), json.dumps(asdict(self)) + "\n")

    @classmethod
    def read(cls, workdir: Workdir, step: int) -> "Note | None":
        try:
            fields = json.loads(workdir.note(step).read_bytes())
            return cls([Score(**score) for score in fields["scores"]], fields["doubtful"])
        except (OSError, ValueError, KeyError, TypeError):
            return None


@dataclass
class Ranking:
    notes: dict[int, Note]

    @classmethod
    def read(cls, workdir: Workdir, manifest: Manifest) -> "Ranking":
        notes = {step: Note.read(workdir, step) for step in workdir.saved_steps()}
        history = History(workdir)
        newest = max(notes, default=0)
        return cls({step: note or _from_history(step, history, manifest, newest) for step, note in notes.items()})

    def ranked(self, aim: Aim) -> list[tuple[int, Row]]:
        """The steps scored under the latest conditions on the most examples, best first, with those scores."""
        scores = [(step, score) for step in sorted(self.notes) for score in self.notes[step].scores]
        scores = [(step, score) for step, score in scores if aim.metric in score.metrics]
        if not scores:
            return []
        latest = scores[-1][1].conditions
        widest = max(score.measure for _, score in scores if score.conditions == latest)
        alike = {step: score.metrics for step, score in scores if score.measure == widest}
        return sorted(alike.items(), key=lambda entry: aim.rank(*entry))

    def leaders(self, count: int, present: Aim) -> set[int]:
        """The `count` best by each measure and each metric that the run has selected by, and the doubtful."""
        contests: dict[tuple[object, Aim], dict[int, Row]] = defaultdict(dict)
        for step, note in self.notes.items():
            for score in note.scores:
                contests[score.measure, Aim(score.metric, score.goal)][step] = score.metrics
                contests[score.measure, present][step] = score.metrics
        leaders = {step for step, note in self.notes.items() if note.doubtful}
        for (_, aim), entries in contests.items():
            ranked = sorted((aim.rank(step, metrics), step) for step, metrics in entries.items())
            leaders.update(step for _, step in ranked[:count])
        return leaders

    def measures(self, step: int) -> set[tuple[str, int]]:
        return {score.measure for score in self.notes[step].scores}


def _from_history(step: int, history: History, manifest: Manifest, newest: int) -> Note:
    """Rebuilds the missing note of a checkpoint from `metrics.jsonl`."""
    if metrics := validation(history.at(step) or {}):
        if any(change["step"] >= step for change in manifest.changes_by_user):
            return Note(doubtful=True)  # Nothing says under which conditions these were measured.
        return Note([Score(manifest.conditions(), manifest.best_metric, manifest.goal, metrics)])
    # The newest one's evaluation, if it was due, is still to come.
    return Note(doubtful=not (step == newest or history.at(step) or _is_between_rows(step, history)))


def _is_between_rows(step: int, history: History) -> bool:
    return bool(history.rows) and not history.damage and history.rows[0]["step"] < step < history.rows[-1]["step"]
