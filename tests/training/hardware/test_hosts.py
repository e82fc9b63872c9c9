"""Real devices and real processes, over loopback."""

import contextlib
import shutil
import signal
import socket

import chex
import pytest

from tests.helpers import (
    UNETR,
    finish,
    in_process_of_its_own,
    ok,
    record,
    refused,
    saved_steps,
    saved_weights,
    spawned,
    wait_for,
)

# 64 examples in batches of 56 leave the second host none in the last batch.
TEN = [*UNETR, "--train.steps=10", "--train.log_every=1", "--train.eval_every=5", "--train.eval_batch_size=56"]
TEN += ["--optimizer.name=sgd", "--augment.mixup=0.3", "--train.accumulate=2", "--train.precision=float32"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def two_hosts(*arguments):
    cluster = [f"--coordinator=127.0.0.1:{free_port()}", "--num_processes=2", "--devices=2"]
    with (
        spawned(*arguments, *cluster, "--process_id=0") as lead,
        spawned(*arguments, *cluster, "--process_id=1") as other,
    ):
        yield lead, other


def assert_close(run, reference):
    for row, expected in zip(record(run), record(reference), strict=True):
        # A pixel whose two best classes tie to within rounding can go either way.
        assert row == {
            key: pytest.approx(value, abs=2e-3 if "valid/" in key else 0, rel=1e-4) for key, value in expected.items()
        }
    chex.assert_trees_all_close(*(saved_weights(folder, 10) for folder in (run, reference)), atol=2e-5, rtol=1e-4)


def rewind(run):
    """As if the run had died after step 5."""
    (run / "checkpoints/10").rename(run / "step_10")
    (run / "summary.json").unlink()


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    """The run on one device."""
    run = tmp_path_factory.mktemp("one") / "run"
    ok(*TEN, f"--workdir={run}")
    return run


@pytest.mark.slow
def test_one_device_four_devices_and_two_hosts_agree_and_resume_each_other(one, tmp_path):
    four, two = tmp_path / "four", tmp_path / "two"
    ok(*TEN, f"--workdir={four}", "--devices=4")
    with two_hosts(*TEN, f"--workdir={two}") as processes:
        lead, other = map(finish, processes)
    assert (lead.status, other.status) == (0, 0), lead.err + other.err
    assert "4 × cpu on 2 hosts" in lead.err and "mean_iou" in lead.out and "step" not in other.err + other.out
    assert record(two)[-1]["valid/examples"] == 64
    assert_close(four, one)
    assert_close(two, one)

    rewind(two)
    assert "Resuming from step 5" in ok(f"--workdir={two}", "--devices=1").err
    assert_close(two, one)
    rewind(four)
    with two_hosts(f"--workdir={four}") as processes:
        lead, other = map(finish, processes)
    assert (lead.status, other.status) == (0, 0) and "Resuming from step 5" in lead.err, lead.err + other.err
    assert_close(four, one)


@pytest.mark.slow
def test_a_sharded_state_gives_the_same_run_and_its_checkpoints_move_both_ways(one, tmp_path):
    plain, four, two = one, tmp_path / "four", tmp_path / "two"
    ok(*TEN, "--train.shard_state=true", f"--workdir={four}", "--devices=4")
    assert_close(four, plain)

    rewind(shutil.copytree(plain, two))
    with two_hosts(f"--workdir={two}", "--train.shard_state=true") as processes:
        lead, other = map(finish, processes)
    assert (lead.status, other.status) == (0, 0) and "Resuming from step 5" in lead.err, lead.err + other.err
    assert_close(two, plain)
    rewind(four)
    assert "Resuming from step 5" in ok(f"--workdir={four}", "--train.shard_state=false", "--devices=1").err
    assert_close(four, plain)


@pytest.mark.slow
def test_a_batch_that_does_not_divide_runs_the_same_on_fewer_devices(tmp_path):
    flags = [flag for flag in TEN if flag != "--devices=1"]
    flags += ["--train.batch_size=12", "--train.eval_batch_size=7", "--train.eval_batches=3"]
    said = ok(*flags, f"--workdir={tmp_path}/most").err
    assert "Using 3 of the 4 devices" in said and "--train.batch_size=16 would use all" in said
    ok(*flags, f"--workdir={tmp_path}/one", "--devices=1")
    assert_close(tmp_path / "most", tmp_path / "one")
    assert "does not divide over 4 devices" in refused(*flags, f"--workdir={tmp_path}/all", "--devices=4")


@pytest.mark.slow
def test_a_signal_to_one_host_stops_both_and_a_dead_host_ends_the_other(tmp_path):
    flags, log = (
        [*TEN, "--train.steps=1000000", "--train.eval_every=1000000", f"--workdir={tmp_path}"],
        tmp_path / "metrics.jsonl",
    )
    with two_hosts(*flags) as (lead, other):
        wait_for(lambda: log.exists() and log.stat().st_size, lead)
        other.send_signal(signal.SIGTERM)
        outcomes = finish(lead), finish(other)
    assert [outcome.status for outcome in outcomes] == [143, 143], outcomes
    assert saved_steps(tmp_path) == [record(tmp_path)[-1]["step"] + 1]
    size = log.stat().st_size
    with two_hosts(*flags) as (lead, other):
        wait_for(lambda: log.stat().st_size > size + 1000, lead)
        other.kill()
        assert finish(lead).status != 0


@pytest.mark.slow
def test_hosts_that_differ_are_refused(tmp_path):
    cluster = [*TEN, f"--coordinator=127.0.0.1:{free_port()}", "--num_processes=2", f"--workdir={tmp_path}/run"]
    with spawned(*cluster, "--process_id=0") as lead, spawned(*cluster, "--process_id=1", "--data.std=0.3") as other:
        outcomes = finish(lead), finish(other)
    assert [outcome.status for outcome in outcomes] == [2, 2], outcomes
    assert "data.std: [0.5] on host 0, [0.3] on host 1" in outcomes[0].err


def test_a_host_that_never_comes(tmp_path):
    cluster = [f"--coordinator=127.0.0.1:{free_port()}", "--num_processes=2", "--process_id=1", "--connect_timeout=1"]
    outcome = in_process_of_its_own(*TEN, *cluster, f"--workdir={tmp_path}")
    assert outcome.status == 2 and "did not all connect within 1 s" in outcome.err and "--coordinator" in outcome.err
