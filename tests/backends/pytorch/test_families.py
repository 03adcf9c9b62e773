"""The families beyond the plain decoders on the pytorch backend: drafts, recurrent state and the prefix cache."""

from dataclasses import replace

import pytest
import torch

from monokernel import Engine, Request
from monokernel.backends import pool
from monokernel.backends.base import Job
from monokernel.backends.pytorch import packed
from monokernel.backends.pytorch.backend import EagerBackend
from monokernel.backends.pytorch.drafting import Chains
from monokernel.reference.cache import recurrent_state
from monokernel.request import Sampling
from monokernel.weights.random import RandomWeights
from tests.support.checkpoints import reference_logits
from tests.support.drafters import make_drafter
from tests.support.families import CASES, save_case, spec_of

CPU = torch.device("cpu")
TEXT = torch.randint(256, (1000,), generator=torch.Generator().manual_seed(0)).tolist()
HYBRID = spec_of("qwen3_5")


def answer(backend, prompt, count=6, **options):
    """The tokens, their log-probabilities, and how many of the prompt's tokens were cached."""
    job = Job(prompt, count, Sampling(), HYBRID.vocab, logprobs=1, **options)
    batches = [each for each in backend.decode(job) if each.ids]
    return [each.ids[0] for each in batches], [each.logprobs[0].chosen for each in batches], batches[0].cached


@pytest.mark.parametrize("case", CASES)
def test_an_answer_matches_transformers(tmp_path, case):
    folder = save_case(tmp_path, case, dtype=torch.float32)
    with Engine.load(folder, backend="pytorch") as engine:
        for length in (300, 280):  # The second goes back into the first.
            result = engine.generate(Request(TEXT[:length], max_tokens=4, ignore_eos=True, logprobs=1))
            table = reference_logits(folder, [*TEXT[:length], *result.token_ids[:-1]])[length - 1 :].log_softmax(-1)
            expected = [float(row[token]) for row, token in zip(table, result.token_ids, strict=True)]
            assert [each.chosen for each in result.logprobs] == pytest.approx(expected, abs=2e-4)


def test_longrope_changes_every_position_once_the_text_is_long(tmp_path):
    folder = save_case(tmp_path, "phi3-longrope", dtype=torch.float32)
    with Engine.load(folder, backend="pytorch") as engine:
        for length in (126, 140, 100):  # Across its 128 positions; on from that answer's prompt; and short again.
            result = engine.generate(Request(TEXT[:length], max_tokens=5, ignore_eos=True, logprobs=1))
            for step, (token, found) in enumerate(zip(result.token_ids, result.logprobs, strict=True)):
                row = reference_logits(folder, [*TEXT[:length], *result.token_ids[:step]])[-1].log_softmax(0)
                assert found.chosen == pytest.approx(float(row[token]), abs=2e-4)


@pytest.mark.skipif(not packed.suits(HYBRID, CPU), reason="needs FBGEMM")
@pytest.mark.parametrize("case", ["qwen3_5", "gemma3", "gemma4", "smollm3", "ministral3"])
def test_rejected_drafts_leave_no_trace(monkeypatch, case):
    spec = spec_of(case)
    plain = EagerBackend(RandomWeights(spec), 128, CPU, speculate=False)
    drafting = EagerBackend(RandomWeights(spec), 128, CPU, drafter=make_drafter(spec, vocab=spec.vocab))
    expected = answer(plain, TEXT[:60], 40)
    text, rows, step = [*TEXT[:60], *expected[0]], [], packed.PackedModel.step

    def often_wrong(self, tokens):
        return ((text[at] + (at % 4 == 0), 0.9) for at in range(len(tokens), min(len(tokens) + 4, len(text))))

    monkeypatch.setattr(Chains, "draft", often_wrong)
    monkeypatch.setattr(packed.PackedModel, "step", lambda self, *args: rows.append(len(args[0])) or step(self, *args))
    prediction = [0 if at % 7 == 0 else token for at, token in enumerate(expected[0], 1)]  # The tree's other branch.
    assert answer(drafting, TEXT[:60], 40, speculate=True, prediction=prediction) == expected
    assert len(rows) < 25 and sum(rows) > 50, "drafts must have been both accepted and rejected"  # noqa: PT018
    assert torch.equal(*(recurrent_state(spec, each._cache.pool.idle[-1].caches[0]) for each in (plain, drafting)))


@pytest.mark.parametrize("case", ["qwen3_5", "gemma3", "glm4_moe_lite"])
def test_an_answer_is_the_same_in_a_cache_that_keeps_growing(monkeypatch, case):
    spec, prompt = spec_of(case), TEXT[:10]
    drafter = make_drafter(spec, vocab=spec.vocab) if packed.suits(spec, CPU) else None
    backend = EagerBackend(RandomWeights(spec), 128, CPU, drafter=drafter)
    expected = answer(backend, prompt, 50)
    monkeypatch.setattr(pool, "GRAIN", 2)
    assert answer(backend, prompt, 50, prefix_cache=False, speculate=True, prediction=expected[0]) == expected
    assert 60 <= backend._cache.pool.idle[-1].capacity < 80


@pytest.mark.parametrize("case", ["glm4_moe_lite", "qwen3_next", "phi3-longrope"])
def test_a_model_that_the_cpu_cannot_verify_in_one_pass_says_so(case):
    assert not EagerBackend(RandomWeights(spec_of(case)), 64, CPU).one_pass


class Conversation:
    """Checks each answer against that of a backend which has cached nothing."""

    def __init__(self, dtype):
        weights = RandomWeights(replace(HYBRID, dtype=dtype))
        self._backend, self._fresh = (EagerBackend(weights, 1024, CPU) for _ in range(2))
        self._tolerance = 1e-4 if dtype == "float32" else 0.05

    def prefilled(self, prompt):
        """How many of its tokens were; `self.text` is then the prompt with its answer."""
        tokens, scores, cached = answer(self._backend, prompt)
        assert scores[0] == pytest.approx(answer(self._fresh, prompt, 1, prefix_cache=False)[1][0], abs=self._tolerance)
        self.text = [*prompt, *tokens]
        return len(prompt) - cached


@pytest.fixture(params=["float32", "bfloat16"])
def chat(request):
    return Conversation(request.param)


def test_a_follow_up_prefills_only_what_is_new(chat):
    assert chat.prefilled(TEXT[:300]) == 300
    assert chat.prefilled(chat.text + TEXT[300:320]) == 1 + 20  # An answer's last token was never fed.


def test_a_rewritten_answer_and_a_resent_prompt_go_back_only_a_little(chat):
    chat.prefilled(TEXT[:300])
    assert chat.prefilled(TEXT[:300]) == 8
    assert chat.prefilled(TEXT[:296] + TEXT[500:530]) == 4 + 30  # Without the four tokens that opened the reasoning.


def test_a_long_run_of_tool_calls_can_still_be_rewritten_from_its_first_answer(chat):
    chat.prefilled(TEXT[:300])
    for turn in range(9):
        assert chat.prefilled(chat.text + TEXT[400 + 30 * turn :][:30]) == 31
    assert chat.prefilled(TEXT[:298] + TEXT[800:850]) == 6 + 50


def test_a_shared_opening_is_kept_once_two_conversations_have_had_it(chat):
    assert [chat.prefilled(TEXT[:200] + TEXT[start : start + 50]) for start in (300, 400, 500)] == [250, 250, 50]
