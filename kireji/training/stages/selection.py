"""The end of a run: picks the best checkpoint, and scores it as `evaluate` would, read back from the disk."""

from dataclasses import asdict
from typing import Any, NamedTuple

from kireji.common.config import override
from kireji.common.console import log
from kireji.training.evaluation import Evaluator, Scores
from kireji.training.inference.loading import Origin, read_checkpoint
from kireji.training.network import Weights
from kireji.training.resolve import Setup
from kireji.training.workdir.history import Row
from kireji.training.workdir.keeper import Keeper


class Last(NamedTuple):
    """The step at which the loop ended, and its validation scores if this process measured them."""

    step: int
    scores: Scores | None


def score_the_best(setup: Setup, evaluator: Evaluator, keeper: Keeper | None, last: Last) -> tuple[Row, list[Scores]]:
    """Returns the summary, and the scores on all of each held-out split. Only host 0 has a keeper."""
    devices = evaluator.devices

    def read(choice: str) -> tuple[Weights, Origin]:
        def on_lead() -> tuple[Weights, dict[str, Any]]:
            assert keeper
            weights, origin = read_checkpoint(keeper.workdir, setup.experiment, choice)
            return weights, asdict(origin)

        weights, origin = devices.arrays_from_lead(on_lead, setup.network.spec)
        return devices.replicate(weights), Origin(**origin)

    examples = len(setup.dataset.examples("valid"))
    for step in devices.from_lead(lambda: keeper.unranked_contenders(examples) if keeper else []):
        log.info("The checkpoints were not all measured alike, so step %d is scored on all of valid.", step)
        metrics = evaluator(read(str(step))[0], "valid", limited=False).metrics
        if keeper:
            keeper.note(step, metrics)

    best, origin = read("best")
    log.info("Scoring the %s.", origin)
    valid = last.scores if origin.step == last.step else None
    if not (valid and valid.evidence and valid.metrics["valid/examples"] == examples):
        valid = evaluator(best, "valid", limited=False, thorough=True)
    summary: Row = {"best_step": origin.step, "steps": last.step, "weights": "ema" if origin.ema else "plain"}
    if tuned := setup.experiment.task.tuned(valid.stats, setup.experiment.data):
        summary["tuned"] = {f"task.{name}": value for name, value in tuned.items()}
        evaluator = evaluator.with_task(override(setup.experiment.task, tuned))
        valid = evaluator(best, "valid", limited=False, thorough=True)
    scores = [valid, evaluator(best, "test", limited=False, thorough=True)] if setup.splits.test else [valid]
    for split in scores:
        summary |= split.metrics
    summary["intervals"] = {name: list(ends) for split in scores for name, ends in split.intervals.items()}
    summary["no_interval"] = {name: reason for split in scores for name, reason in split.no_interval.items()}
    return summary, scores
