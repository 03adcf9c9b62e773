"""Laneformer, from its files to an answer."""

import pytest
import torch

from monokernel import Engine, Request
from monokernel.errors import BackendError, ModelError, RequestError, UnsupportedError
from monokernel.model.config import Config
from monokernel.model.families import read_spec
from monokernel.model.presets import SHAPES
from monokernel.model.sharding import shard
from monokernel.reference.cache import cache_shape
from monokernel.reference.model import Model
from monokernel.weights.sharded import shard_weights
from tests.support.checkpoints import edit_json, load_weights
from tests.support.laneformer import TINY, laneformer_logits, save_laneformer

CPU = torch.device("cpu")
TEXT = torch.randint(256, (300,), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_laneformer(tmp_path_factory.mktemp("laneformer"))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"use_early_comm": True, "pre_norm_lane_agg": True},
        {"lm_head_type": "vocab_parallel", "num_lanes": 8, "num_attention_heads": 16, "num_key_value_heads": 8},
        {"broadcast_delay": 1, "num_lanes": 2},
    ],
)
def test_logits_match_an_independent_version(tmp_path, changes):
    model = Model(load_weights(save_laneformer(tmp_path, **changes)), CPU, torch.float32, 40)
    cache, ids = torch.zeros(cache_shape(model.spec, 40)), torch.tensor(TEXT[:40])
    residuals = [model.forward(ids[start:stop], cache, start) for start, stop in ((0, 30), (30, 31), (31, 40))]
    found = model.logits(torch.cat(residuals))
    torch.testing.assert_close(found, laneformer_logits(tmp_path, TEXT[:40]), atol=1e-4, rtol=0)


def test_a_rank_is_a_lane(folder):
    weights = load_weights(folder)
    model = Model(weights, CPU, torch.float32, 8)
    for lane in range(4):
        own = shard_weights(weights, lane, 4).layer(2, CPU, torch.float32)
        torch.testing.assert_close(vars(own), vars(model.layer(2 * 4 + lane)), atol=0, rtol=0)
    whole = SHAPES["laneformer-2b"]
    lane = shard(whole, 8)
    assert (lane.attention.heads, lane.attention.kv_heads, lane.layers[0].ffn.intermediate) == (4, 2, 1536)
    assert lane.lanes == whole.lanes
    with pytest.raises(RequestError, match=r"8 lanes.*work: 8$"):
        shard(whole, 4)


def test_answers_with_speculation_and_the_prefix_cache(folder):
    with Engine.load(folder, backend="pytorch") as engine:
        plain = engine.generate(Request(TEXT, max_tokens=8, ignore_eos=True, logprobs=1, speculate=False))
        table = laneformer_logits(folder, [*TEXT, *plain.token_ids[:-1]])[len(TEXT) - 1 :].log_softmax(-1)
        assert list(plain.token_ids) == table.argmax(1).tolist()
        assert [each.chosen for each in plain.logprobs] == pytest.approx(table.amax(1).tolist(), abs=2e-4)
        again = engine.generate(Request(TEXT, max_tokens=8, ignore_eos=True, prediction=plain.token_ids))
    assert again.token_ids == plain.token_ids
    assert again.cached_tokens == len(TEXT) - 1
    assert again.accepted_prediction_tokens


@pytest.mark.parametrize(("weights", "error"), [(None, 0.1), ("fp8", 0.3), ("int4", 0.9)])
def test_sixteen_bits_and_fewer_stay_close(tmp_path, weights, error):
    folder = save_laneformer(tmp_path, dtype="bfloat16")
    with Engine.load(folder, backend="pytorch", weights=weights) as engine:
        result = engine.generate(Request(TEXT[:40], max_tokens=4, ignore_eos=True, logprobs=1))
    table = laneformer_logits(folder, [*TEXT[:40], *result.token_ids[:-1]])[39:].log_softmax(-1)
    expected = [float(row[token]) for row, token in zip(table, result.token_ids, strict=True)]
    assert [each.chosen for each in result.logprobs] == pytest.approx(expected, abs=error)


UNCONFIRMED = [key for key in TINY if key.startswith(("use_", "pre_", "lm_", "rope_", "norm_", "s", "broadcast"))]


@pytest.mark.parametrize("key", [*UNCONFIRMED, "num_lanes"])
def test_no_setting_is_guessed(key):
    with pytest.raises(ModelError, match=f"{key} is missing"):
        read_spec(Config({name: value for name, value in TINY.items() if name != key}))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_mlp_comm", False),
        ("lm_head_type", "lane"),
        ("replicated_rmsn_scale", False),
        ("rope_scaling", {"scaling_factor": 8}),
        ("rope_scaling_args", {"scaling_factor": 8}),
        ("quantization_config", {"quant_method": "fp8"}),
    ],
)
def test_unknown_maths_is_refused_by_name(key, value):
    with pytest.raises(UnsupportedError, match=key):
        read_spec(Config(TINY | {key: value}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_lanes": 2}, r"wq.weight has shape \[4, 32, 128\]"),
        ({"num_lanes": 3}, "a multiple of num_lanes"),
        ({"lm_head_type": "vocab_parallel"}, "lm_head.weight has shape"),
        ({"swa_layers": [5]}, "swa_layers"),
        ({"layer_types": ["full_attention"] * 5}, "layer_types"),
    ],
)
def test_a_config_that_contradicts_itself_or_the_weights_is_refused(tmp_path, changes, message):
    edit_json(save_laneformer(tmp_path) / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        load_weights(tmp_path)


@pytest.mark.parametrize("backend", ["compiled", "transformers"])
def test_no_baseline_runs_it_as_an_ordinary_model(folder, backend):
    with pytest.raises(BackendError, match="lanes"):
        Engine.load(folder, backend=backend)


def test_it_takes_no_drafter(folder):
    with pytest.raises(RequestError, match="lanes"):
        Engine.load(folder, drafter=folder)
