"""The one writer of a workdir. It deletes only checkpoints that it can account for, and sets anything else aside."""

import itertools
import json
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from kireji.common.config import unflatten
from kireji.common.console import log
from kireji.common.errors import Fault, UserError, brief
from kireji.common.files import write_atomically
from kireji.training.experiment import Experiment
from kireji.training.state import State
from kireji.training.workdir import checkpoints, own_code, resume
from kireji.training.workdir.history import History, Row, validation
from kireji.training.workdir.layout import Damaged, Workdir
from kireji.training.workdir.manifest import Manifest
from kireji.training.workdir.migrate import FORMAT_VERSION, migrate_settings
from kireji.training.workdir.ranking import Aim, Note, Ranking, Score


class Keeper:
    """Makes every change to a run's checkpoints, history and config. Nothing is written before `begin`."""

    def __init__(self, workdir: Workdir, manifest: Manifest, stored: Manifest | None) -> None:
        self.workdir, self.manifest, self._stored = workdir, manifest, stored
        self.history = History(workdir).warn()
        self.start = 0
        """The step that the run begins or resumes from."""
        self._ranking = Ranking.read(workdir, stored or manifest)
        self._aim = Aim(manifest.best_metric, manifest.goal)
        self._damaged_steps: list[int] = []
        self._settings_at_start: Row | None = None
        self._keep_latest = self._keep_best = 0
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._saving: Future[int] | None = None
        self._waiting_rows: list[Row] = []
        self._has_read_back = False

    def restore(self, spec: State) -> tuple[State, dict[str, Any]] | None:
        """Reads the newest intact state and the sums of its unfinished log line, or returns None if none is saved."""
        for step in reversed(self.workdir.saved_steps()):
            try:
                items, progress = checkpoints.read(self.workdir.checkpoint(step))
            except Damaged as error:
                log.warning("%s", error)
                self._damaged_steps.append(step)
                continue
            if step > self.manifest.total_steps:
                raise UserError(
                    f"This run is at step {step}, past the {self.manifest.total_steps} asked for. Raise --train.steps."
                )
            state = checkpoints.as_state(items, spec)
            log.info("Resuming from step %d.", step)
            self.start = step
            settings = migrate_settings(progress.get("settings", {}), progress.get("format_version", 1))
            self._settings_at_start = settings or (self._stored or self.manifest).settings()
            return state, {} if self.history.at(step) else progress["meter"]
        self._refuse_to_start_over()
        return None

    def _refuse_to_start_over(self) -> None:
        folder = self.workdir.checkpoints
        if self._damaged_steps:
            raise UserError(f"Every checkpoint in {folder} is damaged. Restore a copy, or use a new --workdir.")
        # An older run could log an evaluation while its first checkpoint was still being written.
        evaluated = any(map(validation, self.history.rows)) and not self.workdir.leftovers()
        if evaluated or self.workdir.summary.exists() or (self._stored and self._stored.has_saved):
            raise UserError(
                f"This run has saved checkpoints, but {folder} holds none. Restore them, or use a new --workdir."
            )

    def begin(self, experiment: Experiment, changed_keys: set[str]) -> None:
        """Takes the workdir back to the step that was restored, and records what will differ from there on."""
        self._keep_latest, self._keep_best = experiment.train.keep_latest, experiment.train.keep_best
        for leftover in self.workdir.leftovers():
            shutil.rmtree(leftover)
        for step in self._damaged_steps:
            aside = self._set_aside(self.workdir.checkpoint(step))
            del self._ranking.notes[step]
            log.warning("Falling back to step %d. The damaged step %d is kept in %s.", self.start, step, aside)
        for step, note in self._ranking.notes.items():
            if not Note.read(self.workdir, step):
                note.write(self.workdir, step)
        if self.workdir.summary.exists():
            self._set_aside(self.workdir.summary)
        self.workdir.diverged.unlink(missing_ok=True)
        self.workdir.stopped.unlink(missing_ok=True)
        self._write_config(experiment, changed_keys)
        undone = [row for row in self.history.rows if row["step"] > self.start]
        if self.history.damage or any(map(validation, undone)):  # More is lost than a kill would explain.
            shutil.copyfile(self.workdir.history, self._free_name(self.workdir.history))
        self.history.cut_back(self.start)

    def _write_config(self, experiment: Experiment, changed_keys: set[str]) -> None:
        if self._stored and self._settings_at_start:
            then, now = self._settings_at_start, self.manifest.settings()
            changes = resume.changes_up_to(self.start, self._stored, then, now, changed_keys)
            self.manifest = replace(self.manifest, changes=changes, has_saved=True)
        if self._stored and experiment.code == str(self.workdir.code.absolute()):
            # Keep where the file came from: its imports are there.
            original = {"code": self._stored.experiment["code"]}
            self.manifest = replace(self.manifest, experiment=self.manifest.experiment | original)
        self.manifest.write(self.workdir)
        if experiment.code:
            own_code.adopt(experiment.code)
            own_code.keep(experiment.code, self.workdir)

    def reschedule(self, step: int, keys: dict[str, int]) -> None:
        """Stores the steps that the time budget gives. If it had given others before, that is a change."""
        self.settle()
        manifest, train = self.manifest, self.manifest.experiment["train"]
        changes = resume.budget_change(step, train["steps"], keys["train.steps"])
        experiment = manifest.experiment | {"train": train | unflatten(keys)["train"]}
        self.manifest = replace(
            manifest, experiment=experiment, total_steps=keys["train.steps"], changes=manifest.changes + changes
        )
        self.manifest.write(self.workdir)

    def _set_aside(self, path: Path) -> Path:
        return path.rename(self._free_name(path))

    def _free_name(self, path: Path) -> Path:
        self.workdir.damaged.mkdir(exist_ok=True)
        names = (self.workdir.damaged / f"{path.stem}-{number}{path.suffix}" for number in itertools.count(1))
        return next(name for name in names if not name.exists())

    def save(self, state: State, sums: dict[str, Any]) -> None:
        """Starts writing a checkpoint, once the last one is done."""
        self.settle()
        progress = {"meter": sums, "settings": self.manifest.settings(), "format_version": FORMAT_VERSION}
        self._saving = self._writer.submit(self._write_checkpoint, state, progress)

    def _write_checkpoint(self, state: State, progress: dict[str, Any]) -> int:
        folder = self.workdir.checkpoint(int(state.step))
        checkpoints.write(folder, state, progress)
        if not self._has_read_back:  # A file system on which saving only seems to work shows it at once.
            for item in checkpoints.ITEMS:
                checkpoints.read(folder, [item])
            self._has_read_back = True
        return int(state.step)

    def settle(self) -> None:
        """Waits for a save under way, and writes the rows that waited for it."""
        saving, rows = self._saving, self._waiting_rows
        self._saving, self._waiting_rows = None, []
        if saving:
            self._take_in(saving)
        for row in rows:
            if metrics := validation(row):
                self.note(row["step"], metrics)
            self.history.append(row)

    def settle_if_saved(self) -> None:
        if self._saving is None or self._saving.done():
            self.settle()

    def _take_in(self, saving: Future[int]) -> None:
        """Records a finished save, then deletes the checkpoints that it has made needless."""
        try:
            step = saving.result()
        except (OSError, ValueError, RuntimeError, Damaged) as error:  # TensorStore's full disk is a ValueError.
            log.debug("Saving failed.", exc_info=True)
            raise Fault(
                f"Could not save a checkpoint in {self.workdir.checkpoints}: {brief(error)}\n"
                "The disk may be full or read-only. Earlier checkpoints are intact: make room, then resume."
            ) from error
        self._write_note(step, Note())
        if not self.manifest.has_saved:
            self.manifest = replace(self.manifest, has_saved=True)
            self.manifest.write(self.workdir)
        self._prune()

    def log(self, row: Row) -> None:
        """Appends a row to the history. A score waits for its checkpoint, so that a logged one has its weights."""
        if validation(row) or self._waiting_rows:
            self._waiting_rows.append(row)
        else:
            self.history.append(row)
        self.settle_if_saved()

    def evaluations_since_best(self) -> int:
        """Counts the evaluations since the score last improved. An equal score is no improvement."""
        ranks = [self._aim.rank(0, row) for row in (*self.history.rows, *self._waiting_rows) if validation(row)]
        return len(ranks) - 1 - ranks.index(min(ranks)) if ranks else 0

    def note(self, step: int, metrics: Row) -> None:
        score = Score(self.manifest.conditions(), *self._aim, metrics)
        others = [old for old in self._ranking.notes[step].scores if old != score]
        self._write_note(step, Note([*others, score]))

    def _write_note(self, step: int, note: Note) -> None:
        note.write(self.workdir, step)
        self._ranking.notes[step] = note

    def _prune(self) -> None:
        steps = sorted(self._ranking.notes)
        kept = {*steps[-self._keep_latest :], *self._ranking.leaders(self._keep_best, self._aim)}
        for step in set(steps) - kept:
            del self._ranking.notes[step]
            if self.workdir.checkpoint(step).exists():
                shutil.rmtree(self.workdir.checkpoint(step).rename(self.workdir.discarded(step)))

    def unranked_contenders(self, examples: int) -> list[int]:
        """Lists the candidates for best that lack a score on all `examples`, if they were not measured alike."""
        conditions = self.manifest.conditions()
        contenders = sorted(self._ranking.leaders(1, self._aim))
        measures = {measure for step in contenders for measure in self._ranking.measures(step) or [("", 0)]}
        if len(measures) <= 1 and all(under == conditions for under, _ in measures):
            return []
        # The last step joins them, since its note tells readers which conditions are the latest.
        contenders = sorted({*contenders, max(self._ranking.notes)})
        unranked = [step for step in contenders if (conditions, examples) not in self._ranking.measures(step)]
        return list(filter(self._is_intact, unranked))

    def _is_intact(self, step: int) -> bool:
        try:
            checkpoints.read(self.workdir.checkpoint(step), ("weights", "ema"))
        except Damaged as error:
            log.warning("%s", error)
            return False
        return True

    def finish(self, summary: Row) -> None:
        write_atomically(self.workdir.summary, json.dumps(summary, indent=1) + "\n")
