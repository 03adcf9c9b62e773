"""A model that can't fit is refused before its download, and one that can is not."""

import re
from dataclasses import replace
from math import prod
from types import SimpleNamespace

import pytest
import torch

from monokernel import BackendError, Engine
from monokernel.backends.arena import Arena
from monokernel.backends.cuda.memory import divide_memory
from monokernel.backends.cuda.plan import Plan, multi_token
from monokernel.backends.cuda.probe import Gpu
from monokernel.estimate.calculator import Calculator
from monokernel.estimate.measurements import read_rows
from monokernel.estimate.subjects import of_shape
from monokernel.gpus import find_card
from monokernel.model import budget, memory
from monokernel.model.kv import with_kv
from monokernel.model.precision import format_name, quantised_spec
from monokernel.model.presets import SHAPES
from monokernel.quantise.at_load import quantise
from monokernel.reference.model import cache_shape
from monokernel.runtime import preflight
from monokernel.runtime.engine import engine_from_weights
from monokernel.weights.random import RandomWeights
from tests.support.checkpoints import edit_json, save_checkpoint
from tests.weights.test_hub import NAME, hub  # noqa: F401

QWEN, CODER, OSS = SHAPES["qwen2.5-coder-7b"], SHAPES["qwen3-coder-30b-a3b"], SHAPES["gpt-oss-120b"]


@pytest.fixture
def gpu(monkeypatch):
    """Returns a function that gives the refusal on a card with so many gigabytes free, or None."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "The card")
    monkeypatch.setattr(preflight, "probe", lambda: Gpu("The card", (9, 0), 132, 227 << 10, 0))

    def refusal(gigabytes, spec, backend="auto", weights=None, context=32_768):
        monkeypatch.setattr(preflight, "_free_gpu_bytes", lambda: int(gigabytes * 1e9))
        try:
            preflight.check_memory("M", spec, backend, weights, context)
        except BackendError as error:
            return str(error)

    return refusal


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Returns a function that sets a machine's kilobytes. It has no GPU."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name in ("_MEMINFO", "_CGROUP_LIMIT"):
        monkeypatch.setattr(budget, name, tmp_path / name)

    def build(memory, swap=0, container="max"):
        budget._MEMINFO.write_text(f"MemTotal:   {memory} kB\nMemAvailable:   1 kB\nSwapTotal:   {swap} kB\n")
        budget._CGROUP_LIMIT.write_text(f"{container}\n")

    return build


def test_the_cache_is_the_one_that_backends_allocate():
    assert memory.cache_bytes(OSS, 1000) == 2 * prod(cache_shape(OSS, 1000)) == 73_728_000


@pytest.mark.parametrize(
    ("spec", "format", "name"),
    [(QWEN, None, None), (CODER, "int4", "int4"), (OSS, None, "mxfp4"), (OSS, "fp8", "fp8+mxfp4")],
)
def test_the_spec_that_is_sized_is_the_one_that_loads(spec, format, name):
    assert quantised_spec(spec, format) == quantise(RandomWeights(spec), format).spec
    assert format_name(quantised_spec(spec, format)) == name


def test_the_refusal_names_the_need_what_is_free_and_a_format_that_fits(gpu):
    assert gpu(24, CODER) == (
        "M needs 65.6 GB of GPU memory in 16 bits with a context of 32,768 tokens, and The card has 24.0 GB free; "
        "it would fit with --weights int4 (22.4 GB) or --gpus 4 on a machine with that many cards"
    )
    assert "--weights fp8" in gpu(40, CODER)
    assert "no --weights or --context would" in gpu(4, OSS)
    assert gpu(79, OSS, context=131_072) is None


@pytest.mark.parametrize("gigabytes", [64, 21])
def test_each_suggestion_fits_and_no_longer_context_would(gpu, gigabytes):
    fixes = gpu(gigabytes, CODER, "monokernel").partition("would fit with ")[2].partition(" or --gpus")[0]
    assert re.findall(r"--\w+", fixes) == ["--weights", "--context"]
    for fix in fixes.split(" or "):
        given = dict(re.findall(r"--(\w+) (\w+)", fix))
        weights, context = given.get("weights"), int(given.get("context", 32_768))
        assert gpu(gigabytes, CODER, "monokernel", weights, context) is None
        assert "context" not in given or gpu(gigabytes, CODER, "monokernel", weights, context + 256)


def test_a_quantised_checkpoint_is_offered_no_other_format(gpu):
    assert "would fit with --gpus 2" in gpu(24, replace(quantised_spec(CODER, "fp8"), head_format=None))


@pytest.mark.parametrize(("spec", "backend"), [(QWEN, "pytorch"), (QWEN.with_attention(head_dim=288), "auto")])
def test_quantising_saves_nothing_where_the_kernel_does_not_run(gpu, spec, backend):
    assert gpu(12, QWEN, weights="int4") is None
    assert re.search("in bfloat16 .* no --weights .* Only the monokernel", gpu(12, spec, backend, "int4"))


@pytest.mark.parametrize("backend", ["auto", "monokernel"])
def test_where_the_plan_fails_that_is_the_cause_and_not_memory(gpu, monkeypatch, backend):
    monkeypatch.setattr(preflight, "probe", lambda: Gpu("The card", (8, 9), 128, 44 << 10, 0))
    assert re.match("The kernel can't run M: .* shared memory", refusal := gpu(12, QWEN, backend, "int4"))
    assert ("On PyTorch it needs 17.1 GB" in refusal) == (backend == "auto")
    assert (gpu(80, QWEN, backend, "int4") is None) == (backend == "auto")


def test_no_backend_is_tried_on_a_card_that_torch_has_no_code_for(gpu, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="RTX 5090", major=12))
    assert "no code for RTX 5090; install NVIDIA driver 580" in gpu(32, QWEN, "pytorch")


def test_auto_is_not_refused_what_pytorch_could_run(gpu):
    assert gpu(16, QWEN, "monokernel", context=1024)
    assert gpu(16, QWEN, "auto", context=1024) is None


def test_only_the_config_is_downloaded(hub, host):  # noqa: F811
    host(memory=16 << 20)
    edit_json(hub.models[NAME] / "config.json", hidden_size=8192, intermediate_size=32_768, num_hidden_layers=80)
    with pytest.raises(BackendError, match=r"needs 129\.\d GB of memory in bfloat16, and this machine has 17\.2 GB"):
        Engine.load(NAME, weights="int4")
    assert hub.downloads == ["config.json"]


def test_a_shape_is_refused_too(host):
    host(memory=16 << 20)
    with pytest.raises(BackendError, match=r"^big needs 233\.6 GB"):
        engine_from_weights(RandomWeights(OSS), name="big")


def test_a_cpu_counts_swap_and_a_container_s_limit_but_not_the_context(host):
    def check():
        preflight.check_memory("M", QWEN, "auto", None, 2**30)

    check()  # Not Linux.
    host(memory=8 << 20, swap=8 << 20)
    check()
    host(memory=64 << 20, container=8 << 30)
    with pytest.raises(BackendError, match=r"has 8\.6 GB"):
        check()


@pytest.mark.parametrize(("dtype", "fits"), [(torch.bfloat16, True), (torch.float32, False)])
def test_a_config_that_says_fp32_is_judged_by_its_tensors(host, tmp_path, dtype, fits):
    folder = save_checkpoint(tmp_path / "model", dtype=dtype)
    edit_json(folder / "config.json", dtype="float32")
    host(memory=375)  # Three bytes a parameter.
    if fits:
        Engine.load(folder).close()
    else:
        with pytest.raises(BackendError, match="in float32"):
            Engine.load(folder)


def test_without_a_context_only_the_least_must_fit(gpu):
    assert "--kv fp8 (23.7 GB)" in gpu(24, CODER, weights="int4", context=90_000)
    assert gpu(24, CODER, weights="int4", context=None) is None
    assert "context of 2,048 tokens" in gpu(19, CODER, weights="int4", context=None)


@pytest.mark.parametrize(
    ("shape", "kv", "least"),
    [("qwen3-coder-30b-a3b", "fp8", 90_000), ("qwen3-coder-30b-a3b", None, 49_000), ("glm-4.7-flash", None, 80_000)],
)
def test_the_loader_takes_the_longest_context_that_the_preflight_and_the_calculator_allow(gpu, shape, kv, least):
    spec, card = with_kv(SHAPES[shape], kv), find_card("4090")
    plan = multi_token(Plan(quantised_spec(spec, "int4"), preflight.probe()))
    context, room = divide_memory(plan.spec, plan, None, card.memory_bytes)
    assert least <= context < spec.max_positions
    assert Arena(plan.spec, [], torch.bfloat16).size(context) <= room
    for tokens, fits in ((context, True), (context + 256, False)):
        assert (gpu(24, spec, "monokernel", "int4", tokens) is None) == fits
        assert Calculator(read_rows()).estimate(of_shape(shape), card, 1, "int4", tokens, kv=kv).fits == fits
