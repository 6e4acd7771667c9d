import dataclasses
import warnings

import jax
import jax.numpy as jnp
import pytest

from jaxfront._core import _dispatch
from jaxfront._core._dispatch import Op, choose, explain_choice


@dataclasses.dataclass(frozen=True)
class Device:
    device_kind: str
    compute_capability: str
    platform: str = "gpu"


@pytest.fixture
def on(monkeypatch):
    """Pretends that the default device is a GPU, under a JAX that has the kernels."""
    cpu, use = jax.devices("cpu")[0], jax.default_device
    monkeypatch.setattr(jax, "default_device", lambda device: use(cpu))
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    return lambda *device: monkeypatch.setattr(_dispatch, "default_device", lambda: Device(*device))


def test_kernels_check_themselves_once_on_a_device_even_inside_a_trace(on):
    on("NVIDIA H100", "9.0")
    checks = []
    op = Op("Op", lambda: checks.append(int(jnp.arange(3).sum())))
    jax.jit(lambda x: x + len(choose(op, None)))(1)
    assert (choose(op, None), choose(op, "pallas"), choose(op, "xla"), checks) == (
        "pallas",
        "pallas",
        "xla",
        [3],
    )


def test_a_failed_check_warns_and_uses_xla_unless_pallas_was_named(on):
    def disagree():
        raise AssertionError("slot 3 differs")

    on("NVIDIA L4", "8.9")
    with pytest.warns(UserWarning, match="Op uses XLA.*NVIDIA L4.*slot 3 differs"):
        assert choose(Op("Op", disagree), None) == "xla"
    with pytest.raises(ValueError, match=r"implementation='pallas'.*slot 3 differs"):
        choose(Op("Op", disagree), "pallas")
    with warnings.catch_warnings(action="error"):
        choice = explain_choice(Op("Op", disagree), None)
    assert (choice.implementation, choice.failed_check) == ("xla", True)
    assert "slot 3 differs" in choice.reason


@pytest.mark.parametrize(
    "device", [("Tesla T4", "7.5"), ("AMD Instinct MI300X", "gfx942"), ("TPU v5", "", "tpu")]
)
def test_another_accelerator_gets_xla_and_a_reason(on, device):
    on(*device)
    with warnings.catch_warnings(action="error"):
        op = Op("Op", pytest.fail)
        assert choose(op, None) == "xla"
        choice = explain_choice(op, None)
    assert (choice.implementation, choice.failed_check) == ("xla", False)
    assert device[0] in choice.reason


def test_on_a_cpu_the_kernels_run_only_when_the_interpreter_is_named(on, monkeypatch):
    on("cpu", "", "cpu")
    op = Op("Op", pytest.fail)
    assert (choose(op, None), choose(op, "pallas_interpreter")) == ("cpu", "pallas_interpreter")
    with pytest.raises(ValueError, match=r"need an NVIDIA GPU.*'pallas_interpreter'"):
        choose(op, "pallas")
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.raises(ValueError, match=r"need jax 0\.11\.2"):
        choose(op, "pallas_interpreter")
