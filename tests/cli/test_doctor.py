import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from monokernel import BackendError
from monokernel.bench.measure import Workload
from monokernel.model.presets import SHAPES
from tests.kernel.emulator import EmulatorRuntime
from tests.support.specs import make_spec


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Stands in for the driver's tool; until it is called there is none."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)

    def install(script):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


@pytest.fixture
def card(monkeypatch):
    """The emulator under a real card's name, with a tiny model in the default one's place."""
    runtime = EmulatorRuntime(sms=1)
    runtime.gpu = replace(runtime.gpu, name="NVIDIA H200")
    monkeypatch.setattr("monokernel.backends.cuda.runtime.CudaRuntime", lambda: runtime)
    monkeypatch.setattr("monokernel.backends.cuda.probe.probe", lambda: runtime.gpu)
    monkeypatch.setattr("monokernel.cli.commands.doctor_checks.nvrtc_version", lambda: "13.0")
    monkeypatch.setattr("monokernel.cli.commands.doctor_checks.WORKLOAD", Workload(context=4, tokens=4, runs=1))
    monkeypatch.setitem(SHAPES, "qwen2.5-coder-1.5b", make_spec(32, 64, 1, 1, 32, 100))
    return runtime


def rows(run):
    return {line[:15].strip(): line[15:] for line in run.out.splitlines()}


def test_without_a_gpu_it_names_the_fallback_and_the_fix(cli, nvidia_smi):
    found = rows(cli("doctor"))
    assert (found["GPU"], found["Backend"]) == ("none found", "pytorch on CPU")
    assert "driver" in found["For the kernel"]
    assert {"torch", "CuPy", "Driver"} <= found.keys()


def test_it_fails_where_it_cannot_check_the_gpus_that_were_asked_for(cli, nvidia_smi):
    run = cli("doctor", "--gpus", 2)
    assert run.status == 1
    assert re.match("FAILED: .*no NVIDIA GPU", rows(run)["Cards"])


def test_it_sees_a_card_that_torch_cannot_use(cli, nvidia_smi, monkeypatch):
    nvidia_smi("echo 'NVIDIA L4, 23034 MiB, 550.54.15, 8.9'")
    monkeypatch.setattr("torch.version.cuda", None)
    found = rows(cli("doctor"))
    assert (found["GPU"], found["Driver"]) == ("NVIDIA L4, 23034 MiB", "550.54.15")
    assert "install a CUDA build" in found["For the kernel"]


def test_it_passes_on_a_broken_driver_s_words(cli, nvidia_smi):
    nvidia_smi("echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18")
    assert "version mismatch" in rows(cli("doctor"))["Driver"]


@pytest.mark.parametrize(("driver", "told"), [("570.86.10", True), ("580.65.06", False)])
def test_blackwell_is_told_which_driver_it_needs(cli, nvidia_smi, driver, told):
    nvidia_smi(f"echo 'NVIDIA GeForce RTX 5090, 32607 MiB, {driver}, 12.0'")
    assert ("driver 580 or newer" in rows(cli("doctor")).get("Blackwell", "")) == told


def test_a_torch_with_no_code_for_the_card_leaves_no_backend(cli, monkeypatch):
    monkeypatch.setattr("torch.version.cuda", "12.6")
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.current_device", lambda: 0)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: SimpleNamespace(name="RTX 5090", major=12))
    run = cli("doctor")
    assert run.status == 1
    assert rows(run)["Backend"].startswith("none: PyTorch, built for CUDA 12.6, has no code for RTX 5090")


def test_a_card_that_cannot_be_opened_leaves_no_backend(cli, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable\nFor debugging consider...")

    monkeypatch.setattr("torch.zeros", refuse)
    run = cli("doctor")
    assert run.status == 1
    assert rows(run)["Backend"].endswith("busy or unavailable")


def test_a_kernel_that_does_not_compile_is_not_called_well(cli, card):
    def refuse(program):
        raise BackendError(f"the {program.name} kernel did not compile")

    card.compile = refuse
    found = rows(cli("doctor", "--report"))
    assert (found["Backend"], found["For the kernel"]) == ("pytorch on CPU", "the decode kernel did not compile")
    assert found["Self-check"].startswith("not run")


def test_the_report_checks_the_kernel_and_times_it(cli, card):
    plain, report = cli("doctor"), cli("doctor", "--report")
    found = rows(report)
    assert (plain.status, report.status) == (0, 0)
    assert found["Backend"].startswith("monokernel on NVIDIA H200")
    assert {"For the kernel", "Self-check"}.isdisjoint(rows(plain))
    assert [found[step].split()[0] for step in ("Self-check", "Multi-token")] == ["passed", "passed:"]
    assert re.match(r"[\d,]+ tokens/s.*random bfloat16.*of the card's bandwidth; the estimate is", found["Benchmark"])


def test_the_report_fails_with_the_self_check(cli, card, monkeypatch):
    monkeypatch.setattr("monokernel.backends.cuda.self_check.BOUND", 1e-9)
    run = cli("doctor", "--report")
    assert run.status == 1
    assert rows(run)["Self-check"].startswith("FAILED: the kernel failed its self-check on NVIDIA H200")


def test_it_works_without_torch(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    run = cli("doctor")
    assert run.status == 1
    assert "pip install torch" in rows(run)["Missing"]
