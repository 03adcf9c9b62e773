"""Ranks at published widths, on one card and, where there are several, on those."""

import pytest
import torch

from monokernel.backends.cuda.backend import KernelBackend
from tests.kernel.rig import PLAIN, divergence, forced_logits, random_tokens
from tests.kernel.test_routed_checkpoints import FULL_WIDTH
from tests.support.checkpoints import load_weights, reference_logits, save_checkpoint

from .test_against_transformers import sizes

pytestmark = pytest.mark.gpu

CHECKPOINTS = {
    "qwen2": sizes(3584, 18_944, 28, 4, 128, 4001, layers=2),
    "qwen3_moe": FULL_WIDTH["qwen3_moe"] | {"vocab_size": 4001},
}


@pytest.mark.parametrize("family", CHECKPOINTS)
def test_logits_are_as_close_to_fp32_as_one_ranks(family, tmp_path):
    folder = save_checkpoint(tmp_path, family, device="cuda", tokens=400, **CHECKPOINTS[family])
    weights = load_weights(folder)
    tokens = random_tokens(weights.spec, 2200)
    exact = reference_logits(folder, tokens, torch.float32, "cuda")

    def medians(**placement):
        """They pass over positions where rounding swaps two experts."""
        backend = KernelBackend(weights, len(tokens), **placement, **PLAIN)
        spans = ((0, 200), (2000, 2200))
        return torch.stack([divergence(exact[a:b], forced_logits(backend, tokens[:b], a)).median() for a, b in spans])

    one, cards = medians(), [{"gpus": count} for count in (2, 4, 8) if count <= torch.cuda.device_count()]
    for placement in ({"ranks": 2}, {"ranks": 8}, {"ranks": 4, "tuning": {"host_link": True}}, *cards):
        found = medians(**placement)
        print(f"{family}, {placement}: median KL {found.tolist()}; one rank {one.tolist()}")
        assert (found <= 1.25 * one).all()
