"""Measures Kireji beside MONAI and timm. Run it from the checkout's root, on an otherwise idle machine.

    python -m benchmarks.speed --peers=PYTHON [--pets=DIR] [--imagenet=DIR] [MEASURE ...]

docs/performance.md has the set-up, the method and the figures.
"""

import argparse
import functools
import json
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from tabulate import tabulate

from benchmarks.speed import commands
from benchmarks.speed.networks import NETWORKS, WINDOWED
from benchmarks.speed.turns import ROOT, Facts, race, side

MODES = ["eager", "compiled"]
Rows = Iterator[dict[str, str]]


def steps(options: argparse.Namespace) -> Rows:
    machine = _machine()
    matmul = race({"matmul": side("ours", "matmul")}, options.rounds)["matmul"]["rate"]
    precision, on_cpu = machine["precision"], machine["platform"] == "cpu"
    print(f"Ours runs on {machine['kind']} in {precision}, where a large matmul reaches {matmul / 1e9:,.0f} GFLOP/s.\n")
    allocator = "tuned" if on_cpu else "stock"
    modes = [(precision, mode, allocator) for mode in options.modes]
    for name in options.networks:
        net = NETWORKS[name]
        if not (batch := options.batch or (net.cpu_batch if on_cpu else net.gpu_batch)):
            continue
        peers = {" ".join(mode): side("peers", "step", name, batch, *mode, python=options.peers) for mode in modes}
        ours = {"ours": side("ours", "step", name, batch)}
        if name == "vit_s" and options.imagenet:
            ours["recipe"] = side("ours", "recipe", options.imagenet, batch)
        results = race(ours | peers, options.rounds)
        recipe, ours = results.pop("recipe", None), _alike(results).pop("ours")
        mode, best = max(results.items(), key=lambda item: item[1]["rate"])
        yield {
            "Step": f"{net.title}, batch {batch}",
            "Images/s": f"{ours['rate']:.3g}",
            "Peer's best": f"{best['rate']:.3g} ({ours['rate'] / best['rate']:.2f}×), {mode}",
            "Peak GB": f"{ours['memory']:.2f} / {best['memory']:.2f} ({ours['memory'] / best['memory']:.2f}×)",
            "Of the matmul rate": f"{ours['rate'] * ours['flops'] / matmul:.0%}",
        } | ({"MFU": f"{ours['rate'] * ours['flops'] / ours['peak']:.0%}"} if ours["peak"] else {})
        if recipe:
            yield {
                "Step": "`vit_imagenet`, with its input and augmentation",
                "Images/s": f"{recipe['rate']:.3g}",
                "Peer's best": f"{best['rate']:.3g} ({recipe['rate'] / best['rate']:.2f}×), with neither",
            }


def windows(options: argparse.Namespace) -> Rows:
    precision = _machine()["precision"]
    for name, (net, shape) in WINDOWED.items():
        ways = [("eager", 1), *((mode, 4) for mode in options.modes)]
        peers = {
            f"{mode}, {at_once} at once": side("peers", "windows", name, precision, mode, at_once, python=options.peers)
            for mode, at_once in ways
        }
        results = _alike(race({"ours": side("ours", "windows", name)} | peers, options.rounds))
        ours = results.pop("ours")
        mode, best = max(results.items(), key=lambda item: item[1]["rate"])
        yield {
            "Sliding window": f"{net.title}, over {'×'.join(map(str, shape))}",
            "Seconds": f"{math.prod(shape) / ours['rate']:.3g}",
            "MONAI's best": f"{math.prod(shape) / best['rate']:.3g} ({ours['rate'] / best['rate']:.2f}×), {mode}",
        }


def _machine() -> Facts:
    machine = json.loads(subprocess.check_output(side("ours", "hardware"), cwd=ROOT))
    # Hardware without bfloat16 emulates it, far more slowly than it runs float32.
    return machine | {"precision": "bfloat16" if machine["bfloat16"] else "float32"}


def _alike(results: dict[str, Facts]) -> dict[str, Facts]:
    if len({(result["parameters"], result["platform"]) for result in results.values()}) > 1:
        sys.exit(f"The two sides differ in their parameters or their device: {results}")
    return results


def images(options: argparse.Namespace) -> Rows:
    arguments = (options.imagenet, 64)
    contenders = {
        "Kireji": side("ours", "images", *arguments),
        "Bare tf.data": side("ours", "bare_images", *arguments),
        "torchvision's DataLoader": side("peers", "images", *arguments, python=options.peers),
    }
    rates = {name: result["rate"] for name, result in race(contenders, options.rounds).items()}
    for name, rate in rates.items():
        yield {"ImageNet input": name, "Images/s": f"{rate:,.0f}", "Ours against it": f"{rates['Kireji'] / rate:.2f}×"}


def loop(options: argparse.Namespace) -> Rows:
    def share() -> float:
        bare = race({"bare": side("ours", "bare_step", "unetr_pets_small")}, 3)["bare"]
        return commands.steps_per_second(*_pets_small(options)) * bare["batch_size"] / bare["rate"]

    yield {"Loop": "`unetr_pets_small`", "Of the bare step's speed": f"{_median(share, options):.1%}"}


def start(options: argparse.Namespace) -> Rows:
    commands.seconds_to_first_step(*_pets_small(options))  # It fills the caches.
    seconds = _median(lambda: commands.seconds_to_first_step(*_pets_small(options)), options)
    yield {"From the command": "To the end of the first step of `unetr_pets_small`", "Seconds": f"{seconds:.1f}"}
    for status, *words in ([0, "list"], [0, "--help"], [2, "--experiment=unetr_pets", "--train.stepz=1"]):
        seconds = _median(functools.partial(commands.seconds_to_exit, status, *words), options)
        yield {"From the command": f"`{' '.join(words)}`", "Seconds": f"{seconds:.1f}"}


def score(options: argparse.Namespace) -> Rows:
    commands.seconds_to_first_step(*_pets_small(options))
    for seed in range(options.rounds):
        seconds = commands.seconds_to_score(0.75, *_pets_small(options), f"--seed={seed}")
        yield {"To validation mean IoU 0.75": f"`unetr_pets_small --seed={seed}`", "Seconds": f"{seconds:.0f}"}


def _pets_small(options: argparse.Namespace) -> list[str]:
    return ["--experiment=unetr_pets_small", f"--data.dir={options.pets}", "--devices=1", "--wandb.mode=offline"]


def _median(measure: Callable[[], float], options: argparse.Namespace) -> float:
    return statistics.median(measure() for _ in range(options.rounds))


NEEDS = {
    steps: ["peers"],
    windows: ["peers"],
    images: ["peers", "imagenet"],
    loop: ["pets"],
    start: ["pets"],
    score: ["pets"],
}


def main() -> None:
    measures = {measure.__name__: measure for measure in NEEDS}
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__.splitlines()[0])
    parser.add_argument("measures", nargs="*", help=f"of {', '.join(measures)}; by default all that the flags allow")
    parser.add_argument("--peers", help="the Python of an environment with benchmarks/speed/requirements.txt")
    parser.add_argument("--pets", help="a folder of Oxford-IIIT Pet")
    parser.add_argument("--imagenet", help="a folder with train/<wnid>/")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--batch", type=int, help="in place of each network's own batch size")
    parser.add_argument(
        "--modes", nargs="+", choices=MODES, default=MODES, help="the peer's; `compiled` needs a compiler"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--float32", action="store_true", help="on both sides, even where bfloat16 is faster")
    options = parser.parse_args()
    os.environ["BENCHMARK_PRECISION"] = "float32" if options.float32 else "auto"
    for flag in ("peers", "pets", "imagenet"):
        if path := getattr(options, flag):
            if not Path(path).expanduser().exists():
                parser.error(f"--{flag}: there is no {path}")
            setattr(options, flag, Path(path).expanduser().absolute())
    missing = {name: [f"--{flag}" for flag in NEEDS[m] if not getattr(options, flag)] for name, m in measures.items()}
    chosen = options.measures or [name for name in measures if not missing[name]] or ["steps"]
    for name in chosen:
        if missing.get(name, True):
            parser.error(f"{name} needs {' and '.join(missing[name])}" if name in missing else f"no measure {name!r}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The peers share the GPU.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for name in chosen:
        print(tabulate(list(measures[name](options)), "keys", "github", disable_numparse=True), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
