"""Times `compare` on many distinct copies of one finished run: python benchmarks/compare.py RUN FOLDER COUNT"""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np


def write_copies(run: Path, folder: Path, count: int) -> None:
    """Each has a learning rate of its own. The scores stay the run's, so that its evidence is read and tested too."""
    for number, rate in enumerate(np.geomspace(1e-4, 1e-1, count).round(8).tolist()):
        copy = shutil.copytree(run, folder / str(number), ignore=shutil.ignore_patterns("checkpoints", "wandb"))
        config = json.loads((copy / "config.json").read_text()) | {"seal": ""}
        for part in ("experiment", "requested"):
            config[part]["optimizer"]["learning_rate"] = rate
        (copy / "config.json").write_text(json.dumps(config))


def main(run: Path, folder: Path, count: int) -> None:
    write_copies(run, folder, count)
    for output in ([], [f"--output={folder / 'report.html'}"]):
        began = time.monotonic()
        command = [sys.executable, str(Path(__file__).parents[1] / "run.py"), "compare", str(folder), *output]
        subprocess.run(command, check=True, capture_output=True)
        print(f"{count} runs, {'with the report' if output else 'the table'}: {time.monotonic() - began:.1f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
