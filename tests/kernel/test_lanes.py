"""Delayed tensor parallelism in the kernel, against the independent version of Laneformer."""

from dataclasses import replace

import pytest
import torch

from monokernel.request import Sampling
from tests.support.checkpoints import load_weights
from tests.support.laneformer import laneformer_logits, save_laneformer

from .rig import TOLERANCE, Rig, forced_logits, random_tokens, together
from .test_families import FEW_TOKENS, errors

FP16 = {"dtype": "float16", "head_dim": 32, "hidden_size": 64}
# Changes to the config, and the batch. An even number of layers would fool a tag that flipped with each layer.
CASES = {
    "the mean of the lanes": ({"num_hidden_layers": 4}, 2),
    "their sum, and early sums": ({"use_early_comm": True, "pre_norm_lane_agg": True, "num_lanes": 2}, None),
    "a run of the vocabulary each": ({"lm_head_type": "vocab_parallel", "broadcast_delay": 1}, None),
}


@pytest.fixture(scope="module", params=CASES)
def laneformer(request, make_runtime, tmp_path_factory):
    (changes, batch), folder = CASES[request.param], tmp_path_factory.mktemp("laneformer")
    save_laneformer(folder, **FP16 | changes)
    latency = 0 if batch else 20_000  # That option must change nothing either.
    return Rig(load_weights(folder), make_runtime(sms=8), 64, batch, check=True, link_latency_ns=latency), folder


def test_logits_are_the_independent_versions_and_no_draft_or_neighbour_changes_a_text(laneformer):
    rig, folder = laneformer
    tokens = random_tokens(rig.spec, 20)
    got = forced_logits(rig.backend, tokens, 15)
    assert errors(got.cpu(), laneformer_logits(folder, tokens)[15:]).max() < 3 * TOLERANCE["float16"]
    if rig.backend.kernels.multi:
        assert torch.equal(forced_logits(rig.backend, tokens, 15, 3), got)
        prompt = [20 + token % 4 for token in tokens]
        jobs = [rig.job(prompt[:length], 8, Sampling(2.0, seed=1), logit_bias=FEW_TOKENS) for length in (20, 3)]
        alone = [together(rig, [job])[0] for job in jobs]
        assert together(rig, [replace(job, speculate=True) for job in jobs]) == alone
