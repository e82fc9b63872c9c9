"""The options by which `evaluate`, `predict` and `export` choose their model."""

from dataclasses import dataclass

from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.flags import Repeated
from kireji.training.hardware import cpu
from kireji.training.inference.loading import each_model, load_runs
from kireji.training.inference.trained import Trained
from kireji.training.workdir.layout import Workdir
from kireji.training.workdir.manifest import Manifest


@dataclass(frozen=True)
class Chosen:
    workdir: Repeated = ()
    """A run, finished or live, or an export. Give it several times for an ensemble."""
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
    def suits_onednn(self) -> bool:
        """Decides from the stored configs alone, since JAX must start before the runs are loaded."""
        stored = [(run.code.exists(), Manifest.read(run).keys()) for run in self.workdirs if run.config.exists()]
        return all(cpu.suits_onednn(own, keys["train.precision"], len(keys["data.size"])) for own, keys in stored)

    @property
    def keys(self) -> dict[str, object]:
        return {} if self.mirror is None else {"train.mirror": self.mirror}

    def load(self, keys: dict[str, str]) -> Trained:
        trained = load_runs(self.workdirs, self.checkpoint, {**keys, **self.keys})
        if self.mirror and not trained.experiment.mirrored_axes:
            log.warning("--mirror has no effect: this run flipped no axis in training.")
        return trained
