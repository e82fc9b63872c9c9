"""The options by which commands choose their model."""

from dataclasses import dataclass, replace

from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.flags import Repeated
from kireji.training.inference.loading import each_model, load, load_runs
from kireji.training.inference.trained import Trained
from kireji.training.workdir import artifacts
from kireji.training.workdir.layout import Workdir


@dataclass(frozen=True)
class Chosen:
    workdir: Repeated = ()
    """A run, finished or live, an export or a W&B artifact. Give it several times for an ensemble."""
    checkpoint: str = "best"
    """best, latest or a step."""
    mirror: bool | None = None
    """Average over flips of the axes that training flipped. By default as the run was scored."""

    @property
    def workdirs(self) -> list[Workdir]:
        """The folder of each model, with an exported ensemble replaced by its members."""
        if not self.workdir:
            raise UserError("This command needs --workdir. Add --help for its options.")
        return each_model([Workdir.at(folder) for folder in self.workdir])

    @property
    def has_own_code(self) -> bool:
        return any(run.code.exists() for run in self.workdirs)

    @property
    def keys(self) -> dict[str, object]:
        return {} if self.mirror is None else {"train.mirror": self.mirror}

    def load(self, keys: dict[str, str]) -> Trained:
        trained = load_runs(self.workdirs, self.checkpoint, {**keys, **self.keys})
        if self.mirror and not trained.experiment.mirrored_axes:
            log.warning("--mirror has no effect: this run flipped no axis in training.")
        fetched = [artifacts.pinned(name) for name in self.workdir if artifacts.is_artifact(name)]
        return replace(trained, origin=f"{trained.origin}, from {', '.join(fetched)}") if fetched else trained


@dataclass(frozen=True)
class ChosenEncoder:
    encoder: str
    """A hub name, a folder of hub weights, a run, an export or a W&B artifact."""
    checkpoint: str = "best"
    """Of a run: best, latest or a step."""

    @property
    def name(self) -> str:
        name = artifacts.pinned(self.encoder) if artifacts.is_artifact(self.encoder) else self.encoder
        return name if self.checkpoint == "best" else f"{name} at {self.checkpoint}"

    def load(self) -> Trained:
        return load(self.encoder, self.checkpoint)
