import jax.numpy as jnp
import pytest

from kireji.commands import check
from kireji.models.layers import kernels
from kireji.training.hardware.devices import Devices
from tests.helpers import cli

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def one_recipe(monkeypatch):
    monkeypatch.setattr(check, "_RECIPES", {"unetr_pets": check._RECIPES["unetr_pets"]})


def test_this_machine_passes():
    lines = cli("check", "--devices=3").out.splitlines()
    assert [line[:9].strip() for line in lines] == ["ok", "not run", "ok", "ok", "ok", "ok", "not run"], lines
    assert "killed, then resumed: off by 0.0e+00" in lines[0]


def test_a_kernel_that_rounds_too_much_fails(monkeypatch):
    exact = kernels._cpu_matmul
    monkeypatch.setattr(kernels, "_cpu_matmul", lambda x, w, dtype: exact(x, w, jnp.bfloat16))
    assert next(check.steps(Devices(1))).verdict == "FAILED"
