"""Downloads an experiment's data and weights and fills the caches, so that training needs no network."""

from dataclasses import dataclass

from kireji import experiments, flags
from kireji.common.cache import cache_root
from kireji.common.console import log
from kireji.training.resolve import set_up


@dataclass(frozen=True)
class Options:
    experiment: str
    """A name from `list`, or a Python file."""


OPTIONS, TAKES = (Options,), "keys"


def main(options: Options, keys: dict[str, str]) -> None:
    setup = set_up(flags.apply(experiments.get(options.experiment), keys))
    setup.check_held_out()
    if setup.pretrained:
        setup.pretrained.load()
    for name, teacher in setup.teachers.items():
        log.info("Frozen:     %s, the %s", name, teacher.origin)
    sizes = setup.sizes()
    log.info("Ready: %s. Train with the same flags, where %s and the hub's cache can be read.", sizes, cache_root())
