"""Downloads an experiment's data and weights and fills the caches, so that training needs no network."""

from dataclasses import dataclass

import experiments
from common.cache import cache_root
from common.console import log
from kireji import flags
from training import resolve
from training.inference.trained import find_pretrained


@dataclass(frozen=True)
class Options:
    experiment: str
    """A name from `list`, or a Python file."""


OPTIONS, TAKES = (Options,), "keys"


def main(options: Options, keys: dict[str, str]) -> None:
    experiment = resolve.checked(flags.apply(experiments.get(options.experiment), keys))
    pretrained = find_pretrained(experiment.model.pretrained)
    _, splits = resolve.with_data(resolve.with_weights(experiment, pretrained))
    if pretrained:
        pretrained.load()
    sizes = ", ".join(f"{name} {len(split):,}" for name, split in splits.present().items())
    log.info("Ready: %s. Train with the same flags, where %s and the hub's cache can be read.", sizes, cache_root())
