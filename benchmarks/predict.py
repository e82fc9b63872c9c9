"""Times `predict`, cold and warm, and ONNX Runtime beside it: python -m benchmarks.predict WORKDIR IMAGES [--onnx]"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

RUN = [sys.executable, str(Path(__file__).parents[1] / "run.py")]
ROUNDS, BATCH = 3, 8


def seconds_of_predict(workdir: str, images: str, cache: str) -> tuple[float, float]:
    """Returns the seconds until the first mask is in its place, and until the command ends."""
    with tempfile.TemporaryDirectory() as output:
        command = [*RUN, "predict", f"--workdir={workdir}", f"--input={images}", f"--output={output}"]
        began = time.perf_counter()
        with subprocess.Popen(command, env=os.environ | {"KIREJI_CACHE": cache}, stderr=subprocess.DEVNULL) as process:
            while not any(Path(output).glob("*.png")) and process.poll() is None:
                time.sleep(0.02)
            first = time.perf_counter() - began
        if process.returncode:
            sys.exit(f"This command failed: {' '.join(command)}")
        return first, time.perf_counter() - began


def command_line(workdir: str, images: str) -> None:
    turns = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            turns.append([*seconds_of_predict(workdir, images, cache), *seconds_of_predict(workdir, images, cache)])
    medians = map(statistics.median, zip(*turns, strict=True))
    print("Seconds to the first mask and to the end: cold {:.2f} and {:.2f}, warm {:.2f} and {:.2f}".format(*medians))


def onnx(workdir: str) -> None:
    import numpy as np
    import onnxruntime

    import kireji
    from kireji.training.hardware import runtime

    def rate(network: Callable[[np.ndarray], object], rows: int) -> float:
        times = [time.perf_counter()]
        for _ in range(2 + ROUNDS):
            network(inputs[:rows])
            times.append(time.perf_counter())
        return rows / np.median(np.diff(times)[2:])

    runtime.start(onednn=True)
    model = kireji.load(workdir, changes={"train.precision": "float32"})
    data = model.experiment.data
    inputs = np.random.default_rng(0).integers(256, size=(BATCH, *data.size, data.channels), dtype=np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*RUN, "export", f"--workdir={workdir}", f"--output={folder}", "--format=onnx"], check=True)
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
    for name, network in {"Kireji": model, "ONNX Runtime": lambda x: session.run(None, {"inputs": x})}.items():
        print(
            f"{name}: {rate(network, 1):.3g} images/s one at a time, {rate(network, BATCH):.3g} in batches of {BATCH}"
        )


if __name__ == "__main__":
    onnx(sys.argv[1]) if "--onnx" in sys.argv else command_line(*sys.argv[1:])
