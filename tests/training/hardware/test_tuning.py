"""What the CPU tuning and the benchmark rest on. Nothing here is timed."""

import os
import platform
import re
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

import kireji
from benchmarks.speed import commands, ours, turns
from kireji.models.layers import kernels
from kireji.training.hardware import cpu, runtime
from kireji.training.hardware.devices import Devices
from kireji.training.network import count
from kireji.training.reporting import report
from kireji.training.resolve import set_up
from kireji.training.step import Controls, Step
from kireji.training.workdir.history import History
from kireji.training.workdir.keeper import Keeper
from tests.helpers import EXACT, ROOT, UNETR, VIT, in_process_of_its_own, ok, record
from tests.training.test_step import prepared

HOLES = """
import ctypes, time, psutil
from kireji.training.hardware.cpu import keep_freed_memory
keep_freed_memory()
libc, sizes = ctypes.CDLL(None), []
libc.malloc.restype = ctypes.c_void_p
for size in range(200_000_000, 260_000_000, 10_000_000):  # No block fits the hole of the last.
    block, fence = libc.malloc(size), libc.malloc(size)
    ctypes.memset(block, 1, size)
    time.sleep(0.2)
    libc.free(ctypes.c_void_p(block))
    sizes.append(psutil.Process().memory_info().rss)
print(sizes[0], max(sizes))
"""
KERNELS = """
import os, sys, kireji, jax
from kireji.models.layers import kernels
from kireji.training.hardware import cpu
with cpu.xla_flags(onednn=sys.argv[1] == "True"):
    jax.devices()
    print(kernels.has_onednn(), "onednn" in os.environ["XLA_FLAGS"])
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_the_allocator_keeps_a_freed_block_but_not_every_one():
    np.ones(1_500_000_000, np.uint8)  # The parent's peak must not pass for the child's.
    first, most = map(int, subprocess.check_output([sys.executable, "-c", HOLES], cwd=ROOT).split())
    assert first > 200e6 and most < 800e6  # All six would be 1,350 MB.


def test_xla_flags_put_the_users_last_and_do_not_outlive_the_start(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--theirs=1")
    with cpu.xla_flags():
        assert re.fullmatch("--xla_cpu.* --theirs=1", os.environ["XLA_FLAGS"])
    assert os.environ["XLA_FLAGS"] == "--theirs=1"
    monkeypatch.setenv("XLA_FLAGS", "flags.txt")
    with cpu.xla_flags():
        assert os.environ["XLA_FLAGS"] == "flags.txt"


@pytest.mark.slow
@pytest.mark.parametrize("asked", [False, True])
def test_the_kernels_find_onednn_only_where_its_flag_is_set(asked):
    command, plain = [sys.executable, "-c", KERNELS, str(asked)], os.environ | {"XLA_FLAGS": ""}
    found, flagged = subprocess.check_output(command, cwd=ROOT, env=plain, text=True).split()
    assert found == flagged and (asked or found == "False")


@pytest.mark.same_programs
def test_no_code_of_a_users_ever_runs_on_onednn(segmenter, tmp_path, monkeypatch):
    class Started(Exception):
        pass

    def start(hardware=None, onednn=False):
        raise Started(onednn)

    monkeypatch.setattr(runtime, "start", start)
    (file := tmp_path / "mine.py").write_text("import kireji\ndef experiment():\n    return kireji.get('vit_fake')\n")
    for expected, begin in [
        (True, lambda: ok(*UNETR)),
        (True, lambda: ok("predict", f"--workdir={segmenter}", f"--input={tmp_path}", f"--output={tmp_path}/out")),
        (False, lambda: ok(f"--experiment={file}", EXACT)),
        (False, lambda: kireji.train(kireji.get("vit_fake"))),
    ]:
        with pytest.raises(Started, match=str(expected)):
            begin()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("unetr_auto", {"plan.auto": False, "model.encoder.layer_scale": 0.5, "model.probe": 4, "model.stride": 2}),
        ("vit_mae", {"model.encoder.swiglu": True, "model.encoder.patch": 4, "optimizer.name": "sgd"}),
    ],
)
def test_onednn_gives_a_wide_network_the_step_that_the_stock_compiler_does(name, keys):
    if not kernels.has_onednn():
        pytest.skip("this jaxlib has no oneDNN")
    keys |= {"data.fake": True, "data.size": 64, "train.batch_size": 4, "train.precision": "float32"}
    keys |= {"model.encoder.width": 256, "model.encoder.depth": 1, "model.encoder.heads": 2}
    setup = set_up(kireji.override(kireji.get(name), keys), Devices(1))
    step, rng = Step(setup.network, setup.devices, {}), np.random.default_rng(0)
    weights = jax.tree.map(lambda x: x + rng.normal(0, 0.02, x.shape).astype(x.dtype), setup.first_weights())
    state, batch, moves = step.initial_state(weights), setup.devices.shard(next(setup.dataset.train())), []
    lowered = step.lower(step.place(state), batch)
    for onednn in (True, False):
        program = lowered.compile({"xla_cpu_experimental_onednn_custom_call": onednn})
        after = step.fetch(program(*step.arguments(step.place(state), batch, Controls(np.ones(2))))[0]).weights.flat()
        moves.append({key: after[key] - before for key, before in weights.flat().items() if key.endswith("/w")})
    for key, expected in moves[1].items():
        assert np.linalg.norm(moves[0][key] - expected) <= 0.02 * np.linalg.norm(expected), key


@pytest.mark.slow
def test_convolutions_keep_the_fast_layout_under_accumulation():
    setup = prepared(UNETR, **{"train.accumulate": 2})
    step = Step(setup.network, setup.devices, {})
    state = setup.devices.replicate(step.initial_state(setup.first_weights()))
    program = step.lower(state, setup.devices.shard(next(setup.dataset.train()))).compile()
    assert set(re.findall(r"dim_labels=([\w>-]+)", program.as_text())) == (
        set() if kernels.has_onednn() else {"b01f_01io->b01f"}
    )


@pytest.mark.parametrize("name, peers", [("unetr_small", 6_574_163), ("unetr_base", 87_708_947), ("vit_s", 22_050_280)])
def test_benchmarked_networks_have_the_parameters_of_monai_and_timm(name, peers):
    assert count(set_up(ours.benchmarked(name, 1), read=False).network.spec.params) == peers


def test_the_compiler_as_users_have_it_gives_the_run_of_the_tests_quick_one(segmenter, tmp_path):
    outcome = in_process_of_its_own(*UNETR, f"--workdir={tmp_path}/run", env=os.environ | {"XLA_FLAGS": ""})
    assert outcome.status == 0, outcome.err
    stock, quick = (
        [row["train/loss"] for row in record(run) if "train/loss" in row] for run in (tmp_path / "run", segmenter)
    )
    assert len(stock) == 6
    np.testing.assert_allclose(stock, quick, rtol=5e-3)


@pytest.mark.same_programs
def test_a_device_that_runs_ahead_is_not_waited_for_to_log_prune_or_draw(segmenter, tmp_path, monkeypatch):
    events, in_the_loop = [], set()

    def spy(owner, name, note):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (note(*args), real(*args))[1])

    def note_thread(name):
        return lambda *_: threading.current_thread() is threading.main_thread() and events.append(name)

    monkeypatch.setattr(Devices, "lag", 2)
    spy(Step, "__call__", lambda *_: events.append("step"))
    spy(report.Report, "write", lambda _, row, scores: in_the_loop.add((row["step"], events.count("step"))))
    spy(History, "append", lambda _, row: row["step"] % 12 and row["step"] < 12 and note_thread("append")())
    spy(report, "save_sheet", lambda *args: "valid_" in args[2].name and note_thread("draw")())
    spy(Keeper, "settle_if_saved", note_thread("prune"))
    ok(*UNETR, f"--workdir={tmp_path}/run")
    assert set(events) == {"step"} and {(5, 7), (15, 17), (20, 22)} < in_the_loop
    assert record(tmp_path / "run") == record(segmenter)


@pytest.mark.slow
def test_a_race_gives_each_contender_its_own_rate_and_names_one_that_fails():
    def contender(done):
        code = f"from benchmarks.speed import turns; turns.SECONDS = 0; turns.serve(lambda: {done}, done={done})"
        return [sys.executable, "-c", code]

    results = turns.race({"idle": contender(0), "busy": contender(1)}, 2)
    assert results["idle"]["rate"] == results["idle"]["done"] == 0 < results["busy"]["rate"]
    with pytest.raises(SystemExit, match="1 / 0"):
        turns.race({"busy": contender(1), "broken": contender("1 / 0")}, 1)


@pytest.mark.slow
def test_a_timed_run_gives_each_logged_row_once():
    with commands.logged_rows(*VIT) as rows:
        assert [row["step"] for _, row in rows] == [5, 10, 12, 15, 20, 24]
