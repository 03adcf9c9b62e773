"""Grammars, biases and a prompt's scores, against sampling the kernel's own logits under a mask at every position."""

import json
from dataclasses import replace

import jsonschema
import pytest

from monokernel import Request
from monokernel.request import Sampling
from tests.backends.test_constraint import END, SLOTS, VOCAB, Slots
from tests.support.drafters import make_drafter
from tests.support.scripted import scripted_engine
from tests.support.specs import make_spec

from .rig import Rig, forced_logits, masked_choices, random_tokens, together

SPEC = make_spec(32, 32, 1, 1, 32, VOCAB, (0,))
PROMPT = [5, 6, 7]
WARM = Sampling(1.0, frequency_penalty=1.0, seed=3)


@pytest.fixture(scope="module")
def rig(make_runtime):
    return Rig(SPEC, make_runtime(), 64, 2)


def constrained(rig, slots, sampling, max_tokens=20, **options):
    return rig.job(PROMPT, max_tokens, sampling, eos=frozenset([END]), grammar=Slots(slots), **options)


def masked_everywhere(rig, answer, slots, sampling):
    rows = forced_logits(rig.backend, [*PROMPT, *answer[:-1]])[len(PROMPT) - 1 :].cpu()
    return masked_choices(rig.job(PROMPT, 20, sampling), rows, slots)


@pytest.mark.parametrize("slots", [SLOTS, SLOTS[2:]], ids=["forced start", "masked start"])
@pytest.mark.parametrize("sampling", [Sampling(), WARM], ids=["greedy", "warm"])
def test_the_answer_is_the_masked_one_alone_with_drafts_and_beside_another(rig, slots, sampling):
    (answer,), other = together(rig, [constrained(rig, slots, sampling)]), rig.job([1, 2], 14, WARM)
    assert answer == masked_everywhere(rig, answer, slots, sampling)
    beside = together(rig, [constrained(rig, slots, sampling, speculate=True), other])
    assert beside == [answer, *together(rig, [other])]


def test_a_long_forced_run_takes_no_step_even_where_the_model_complies(rig):
    slots = [range(9), range(9), *[[3]] * 5, range(9), range(9), [END]]
    batches = list(rig.backend.decode(constrained(rig, slots, Sampling(), logit_bias={3: 100.0})))
    assert [token for batch in batches for token in batch.ids] == [*[3] * 9, END]
    assert sum(verdict.drafted for batch in batches for verdict in batch.verdicts) == 6  # With the end.


def test_a_schema_holds_with_a_learned_drafter_and_the_text_is_the_same(make_runtime):
    fields = {"a long name": {"type": "integer", "minimum": 0, "maximum": 99}, "b": {"enum": ["x", "yes", None]}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    drafter = make_drafter(SPEC, vocab=VOCAB, layer={"heads": 1, "kv_heads": 1, "head_dim": 32})
    rig = Rig(SPEC, make_runtime(), 256, 2, drafter)
    with scripted_engine(rig.backend, template="{{ messages[0].content }}") as engine:
        for seed in range(2):
            request = Request("Hi", json_schema=schema, temperature=1, seed=seed, max_tokens=250, prefix_cache=False)
            drafted, plain = (engine.generate(replace(request, speculate=speculate)) for speculate in (True, False))
            jsonschema.validate(json.loads(drafted.content), schema)
            assert drafted.token_ids == plain.token_ids
    assert rig.backend.drafter


def test_truncation_is_among_the_allowed_tokens(rig):
    slots, picky = [range(100, 130), range(200, 203), [END]], Sampling(3.0, top_k=5, top_p=0.8)
    for seed in range(3):
        (answer,) = together(rig, [constrained(rig, slots, replace(picky, seed=seed))])
        assert answer == masked_everywhere(rig, answer, slots, replace(picky, seed=seed))


@pytest.mark.parametrize("max_tokens", [1, 5, 20])
def test_forced_tokens_have_log_probabilities_and_keep_to_the_limit(rig, max_tokens):
    batches = list(rig.backend.decode(constrained(rig, SLOTS, WARM, max_tokens, logprobs=0)))
    answer, scores = (
        [t for batch in batches for t in batch.ids],
        [s.chosen for batch in batches for s in batch.logprobs],
    )
    assert [answer] == together(rig, [constrained(rig, SLOTS, WARM, max_tokens)])
    assert len(answer) == min(max_tokens, len(SLOTS))
    table = forced_logits(rig.backend, PROMPT + answer[:-1])[2:].log_softmax(-1)
    assert scores == pytest.approx(table[range(len(answer)), answer].tolist(), abs=1e-5)


def test_a_bias_is_added_after_the_penalties(rig):
    sampling = Sampling(repetition_penalty=100.0, frequency_penalty=20.0)
    assert rig.generate(PROMPT, 4, sampling, logit_bias={9: 70.0, 300: 60.0}) == [9, 300, 9, 300]


def test_a_prompt_is_scored_across_launches(rig):
    prompt = random_tokens(SPEC, 40)
    first, *rest = rig.backend.decode(rig.job(prompt, 3, prompt_logprobs=1))
    table = forced_logits(rig.backend, prompt[:-1]).log_softmax(-1)
    assert [each.chosen for each in first.prompt_logprobs] == pytest.approx(
        table[range(39), prompt[1:]].tolist(), abs=1e-5
    )
    assert sum(len(batch.ids) for batch in (first, *rest)) == 3
