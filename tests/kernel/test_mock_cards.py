"""`Engine.load` with the real CudaRuntime and CUDA graphs, on one mock card and on two."""

import pytest
import torch

from monokernel import Engine, Request
from monokernel.backends.cuda import link
from tests.support.checkpoints import reference_logits, save_checkpoint

from .mock_cuda import NAME, mock_cards
from .rig import PLAIN

PROMPT = list(range(3, 43))
FOLLOW_UP = [*PROMPT, *range(60, 100)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Each token takes every expert, so that no rounding can swap two."""
    settings = {"num_experts": 3, "num_hidden_layers": 2, "head_dim": 32, "dtype": torch.float16}
    return save_checkpoint(tmp_path_factory.mktemp("routed"), "qwen3_moe", **settings)


@pytest.mark.parametrize(
    ("gpus", "peer_access", "device", "note"),
    [(1, False, NAME, ""), (2, True, f"2 x {NAME}", ""), (2, False, f"2 x {NAME}", "no peer access")],
)
def test_a_prompt_and_its_follow_up_score_as_in_transformers(model, monkeypatch, gpus, peer_access, device, note):
    monkeypatch.setattr(link, "TEST_ROUNDS", 4)
    monkeypatch.setattr(link, "TEST_SECONDS", 30)  # A mock card builds a kernel as it first launches it.
    options = {"max_tokens": 3, "logprobs": 0, "temperature": 0, "frequency_penalty": 1e-6, "ignore_eos": True}
    with mock_cards(gpus, 2, peer_access=peer_access), Engine.load(model, gpus=gpus, context=128, **PLAIN) as engine:
        results = [engine.generate(Request(prompt, **options)) for prompt in (PROMPT, FOLLOW_UP)]
    assert (engine.info.backend, engine.info.device) == ("monokernel", device)
    assert note in engine.info.note if note else engine.info.note is None
    assert [result.cached_tokens for result in results] == [0, len(PROMPT)]
    for prompt, result in zip((PROMPT, FOLLOW_UP), results, strict=True):
        rows = reference_logits(model, [*prompt, *result.token_ids[:-1]])[-3:].log_softmax(1)
        expected = rows[range(3), list(result.token_ids)].tolist()
        assert [each.chosen for each in result.logprobs] == pytest.approx(expected, abs=0.02)
