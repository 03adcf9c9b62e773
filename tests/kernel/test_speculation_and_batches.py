"""Speculation and batching change no token, and the kernel drafts as its Python reference does."""

from dataclasses import replace
from threading import Event

import pytest
import torch

from monokernel import Engine, Request
from monokernel.backends.cuda import turns
from monokernel.backends.cuda.costs import DraftCosts, measure_costs
from monokernel.backends.ngram.proposer import CERTAIN, PRIOR_RATES, NgramProposer
from monokernel.request import Sampling
from monokernel.runtime.internals import loaded_model, stream_alone
from monokernel.text.example_prompts import load_suggestions
from tests.support.specs import make_spec

from .crowd import EveryLayer, check_crowded_answers
from .rig import Edited, Rig, random_tokens, recording, sharpen_attention, together

# Every layer has its own schedule, and positions near 32 and 48 change the number of splits and then the method.
SPEC = make_spec(32, 32, 1, 1, 32, 67, (0, 5, 40))
POISON = 66
WARM = Sampling(temperature=2.0, seed=1)
NOISE = Sampling(temperature=1e6, seed=1)  # The same text from any weights, for tests that count drafts.
PICKY = Sampling(temperature=1.5, top_k=9, top_p=0.9, repetition_penalty=1.2, frequency_penalty=0.1, seed=2)


class Poisoned(Edited):
    def embedding(self, device, dtype):
        table = super().embedding(device, dtype)
        table[POISON, 1] = torch.nan
        return table


@pytest.fixture(scope="module")
def shared_rig(make_runtime):
    weights = Poisoned(SPEC, edit_layer=sharpen_attention)
    rig = Rig(
        weights,
        make_runtime(sms=3, shared_bytes=130_000),
        100,
        8,
        short_splits=2,
        split_tiles=2,
        long_from=48,
        bundles=True,
    )
    rig.backend.kernels.multi.budget_ns = (
        10**12
    )  # A new launch looks for drafts at once, which the reference can't know of.
    return rig


@pytest.fixture
def rig(shared_rig):
    shared_rig.backend.ngram_table.zero_()
    shared_rig.backend.kernels.costs = DraftCosts()
    return shared_rig


def job(rig, length, count, sampling=WARM, **options):
    """A few tokens to choose from make for many drafts, right and wrong."""
    prompt = [token % 4 for token in random_tokens(SPEC, length, seed=length)]
    return rig.job(prompt, count, sampling, **{"vocab": 4} | options)


def answer(rig, job):
    batches = list(rig.backend.decode(job))
    return [token for batch in batches for token in batch.ids], [v for batch in batches for v in batch.verdicts]


def speculate(rig, job, prediction=()):
    """The verdicts, once they and the n-gram table are seen to be the reference's, and the text to be unchanged."""
    job, ngrams = replace(job, speculate=True, prediction=prediction), rig.backend.ngram_table.cpu().clone()
    ids, verdicts = answer(rig, job)
    assert ids == answer(rig, replace(job, speculate=False, prediction=()))[0]
    reference = NgramProposer(job, ngrams, rig.backend.kernels.costs.at(0, 1))
    assert verdicts == [reference.judge(token) for token in ids]
    assert torch.equal(rig.backend.ngram_table.cpu(), ngrams)
    return verdicts


def drafted(verdicts):
    return sum(verdict.drafted for verdict in verdicts)


@pytest.mark.parametrize("sampling", [Sampling(), WARM, PICKY], ids=["greedy", "warm", "picky"])
def test_drafts_from_the_text_and_the_successors(rig, sampling):
    assert drafted(speculate(rig, job(rig, 25, 30, sampling))) >= 3


def test_successors_alone_draft_what_an_earlier_answer_had(rig):
    fresh = job(rig, 6, 10, NOISE, vocab=POISON)
    cold, _, warm = (drafted(speculate(rig, fresh)) for _ in range(3))
    assert (cold, warm >= 6) == (0, True)


def test_trees_leave_the_logits_and_the_cache_of_plain_steps(rig, monkeypatch):
    for module in ("ngram.proposer", "cuda.sequence_buffers"):  # Equal chances make bushy trees.
        monkeypatch.setattr(f"monokernel.backends.{module}.PRIOR_RATES", (CERTAIN // 3,) * len(PRIOR_RATES))
    plain = job(rig, 24, 36, NOISE, vocab=3)
    assert drafted(speculate(rig, plain)) >= 16  # Lone chains would get a third.
    alone, expected = recording(rig.backend, plain, 23)
    rig.backend.kernels.single.run([alone])
    sequence, logits = recording(rig.backend, replace(plain, speculate=True), 23)
    assert sum(record.verdict.drafted for record in rig.backend.kernels.multi.run([sequence])) >= 16
    assert torch.equal(logits, expected)
    assert torch.equal(sequence.cache[..., :59, :], alone.cache[..., :59, :])


def test_a_prediction_is_followed_and_found_again_after_each_difference(rig):
    edit = job(rig, 6, 60, NOISE, vocab=POISON)
    text = answer(rig, edit)[0]
    assert [verdict.drafted for verdict in speculate(rig, edit, text)] == ([True] * 7 + [False]) * 7 + [True] * 3 + [0]

    rig.backend.ngram_table.zero_()
    prediction = [*text[:10], 1, 1, 1, *text[13:25], *text[29:42], 2, 2, 2, 2, 2, *text[42:]]
    verdicts = speculate(rig, edit, prediction)
    assert all(drafted(verdicts[start : start + 9]) >= 6 for start in (0, 15, 31, 44))
    assert sum(verdict.predicted for verdict in verdicts if not verdict.drafted) >= 3


def test_after_many_misses_it_rests_and_can_still_come_back(rig):
    hot = job(rig, 6, 50, replace(NOISE, presence_penalty=1e12), vocab=POISON)  # No token comes twice.
    text = answer(rig, hot)[0]
    verdicts = speculate(rig, hot, text[18:])
    assert [verdict.drafted for verdict in verdicts].index(True) == 24


def test_an_end_token_among_the_drafts_ends_the_answer(rig):
    edit = job(rig, 6, 9, NOISE, vocab=POISON)
    text = answer(rig, edit)[0]
    assert len(speculate(rig, replace(edit, eos=frozenset([text[3]])), text)) == 4


def test_drafts_stay_inside_a_full_context(rig):
    edit = job(rig, 95, 5, NOISE, vocab=POISON)
    assert drafted(speculate(rig, edit, answer(rig, edit)[0] + [1] * 9)) == 4


def test_nan_in_a_wrong_draft_is_no_error(rig):
    edit = job(rig, 6, 6, NOISE, vocab=POISON)
    text = answer(rig, edit)[0]
    assert speculate(rig, edit, [*text[:2], POISON, *text[3:]])[2] == (False, 3)


def test_logprobs_are_the_same_with_drafts(rig):
    plain = job(rig, 3, 40, logprobs=2)
    scores = [
        [score for batch in rig.backend.decode(each) for score in batch.logprobs]
        for each in (plain, replace(plain, speculate=True))
    ]
    assert len(scores[0]) == 40
    assert scores[0] == scores[1]


@pytest.mark.parametrize(("length", "builds"), [(4, ["multi", "plain"]), (1, ["plain"]), (9, ["plain"])])
def test_a_lone_plain_request_takes_the_multi_token_kernel_only_for_what_prefill_left(rig, monkeypatch, length, builds):
    plain, launches = job(rig, length, 6, PICKY, vocab=POISON), []
    alone, _ = recording(rig.backend, plain, 8 * (length == 9))
    rig.backend.kernels.single.run([alone])
    for name, decoder in (("plain", rig.backend.kernels.single), ("multi", rig.backend.kernels.multi)):

        def watched(arguments, name=name, kernel=decoder._kernels[0]):
            launches.append((name, arguments.sequences[0].end))
            kernel(arguments)

        monkeypatch.setattr(decoder, "_kernels", [watched])
    assert answer(rig, plain)[0] == alone.tokens[length:]
    assert list(dict.fromkeys(launches)) == [(name, length + 5 * (name == "plain")) for name in builds]


def test_eight_requests_of_any_kind_get_the_text_that_each_gets_alone(rig):
    kinds = [{}, {"sampling": PICKY}, {"speculate": True}, {"sampling": Sampling(), "logprobs": 1}]
    lengths = (1, 3, 9, 30, 46, 70, 2, 15)
    jobs = [job(rig, length, 14 - index, vocab=POISON, **kinds[index % 4]) for index, length in enumerate(lengths)]
    assert together(rig, jobs) == [answer(rig, each)[0] for each in jobs]


@pytest.mark.parametrize("count", [2, 3, 8])
def test_one_launch_takes_them_all_and_spare_places_go_to_drafts(rig, count):
    jobs = [job(rig, 7 + 9 * index, 8, NOISE, vocab=POISON) for index in range(count)]
    texts, sequences = [answer(rig, each)[0] for each in jobs], []
    for each, text in zip(jobs, texts, strict=True):
        each = replace(each, speculate=True, prediction=text)
        sequences.append(recording(rig.backend, each, len(each.prompt) - 1)[0])
    rig.backend.kernels.multi.start(sequences)
    while rig.backend.kernels.multi.running:
        rig.backend.kernels.multi.collect()
    got = [sequence.take() for sequence in sequences]
    assert [tokens.ids for tokens in got] == texts
    assert [drafted(tokens.verdicts) for tokens in got] == [{2: 6, 3: 5, 8: 0}[count]] * count


def test_requests_join_leave_and_fail_while_others_run(rig):
    jobs = [job(rig, 20, 40, speculate=True), job(rig, 8, 90), rig.job([1, POISON], 5), job(rig, 40, 9, speculate=True)]
    first, left, failed, last = together(rig, jobs, joins=[0, 1, 2, 3], leaves={1: 4})
    assert (first, last) == (answer(rig, jobs[0])[0], answer(rig, jobs[3])[0])
    assert left == answer(rig, replace(jobs[1], max_tokens=len(left)))[0]
    assert "NaN" in str(failed)
    assert rig.runtime.idle()
    assert rig.backend.batch.sequences == []


def test_the_engine_batches_and_a_newcomer_copies_a_running_prompt(rig):
    engine = Engine(rig.backend, None, SPEC)
    requests = [Request(job(rig, 20, 1).prompt, max_tokens=5, temperature=0, seed=seed) for seed in range(3)]
    results = [list(stream)[-1].result for stream in stream_alone(engine, requests)]
    assert (engine.info.max_batch, engine.info.speculation) == (8, True)
    assert [result.cached_tokens for result in results[1:]] == [19, 19]
    assert len({result.token_ids for result in results}) == 1


@pytest.mark.gpu
@pytest.mark.real_model
@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.8, "top_p": 0.9, "seed": 5}])
def test_the_real_model_writes_the_same_with_drafts_and_neighbours(real_engine, sampling):
    loaded_model(real_engine).backend.finish_loading()
    options = {"max_tokens": 300, "prefix_cache": False, **sampling}
    requests = [Request(suggestion.text, **options) for suggestion in load_suggestions()[:8]]
    plain = [real_engine.generate(replace(request, speculate=False)).token_ids for request in requests]
    alone = [real_engine.generate(request) for request in requests]
    batched = [list(stream)[-1].result for stream in list(map(real_engine.stream, requests))]
    assert [result.token_ids for result in alone] == plain == [result.token_ids for result in batched]
    assert sum(result.steps for result in alone) < sum(map(len, plain))
    assert (real_engine.info.backend, real_engine.info.max_batch) == ("monokernel", 4)


def test_costs_are_measured_up_to_the_end_of_the_context(rig):
    costs = measure_costs(rig.backend.kernels.multi, rig.backend.ranks.empty_caches(rig.backend.context), SPEC.vocab)
    assert costs.positions == (52,)
    assert min(costs.at(52, 1)[1:]) > 0


def test_a_threshold_follows_the_position_and_a_batch_pays_only_for_each_draft():
    costs = DraftCosts((100, 300), ((0.4, 0.1, 0.2), (0.8, 0.2, 0.4)))
    assert costs.at(200, 1) == (3072, 768, 1536)
    assert costs.at(0, 4) == (0, round(5120 * 0.4 / 1.7), round(5120 * 0.8 / 1.7))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.gpu) for seed in (10, 20, 30))])
def test_answers_that_crowd_the_pool_are_what_they_are_alone(rig, monkeypatch, seed):
    seen = check_crowded_answers(rig, monkeypatch, seed, 5, vocab=POISON)
    assert seen["parked"]
    assert seen["resumed"]


def test_a_prompt_that_is_scored_lets_others_have_their_tokens(rig):
    running, scored = rig.backend.decode(job(rig, 3, 97)), rig.backend.decode(job(rig, 90, 1, prompt_logprobs=0))
    next(running)
    assert 32 <= next(scored).prefilled < 89
    running.close()
    assert len(list(scored)[-1].prompt_logprobs) == 89


def test_an_answer_goes_on_during_a_prefill_and_a_cancel_keeps_its_whole_chunks(rig, monkeypatch):
    monkeypatch.setattr(rig.backend.prefill, "chunk_tokens", 16)
    monkeypatch.setattr(turns, "_Deadline", EveryLayer)
    monkeypatch.setattr(turns, "_DECODE_SHARE", 0)
    monkeypatch.setattr(rig.backend.kernels.single, "budget_ns", 0)  # A step a launch.
    long = replace(job(rig, 83, 2), prompt=[9, *job(rig, 82, 2).prompt], prefix_cache=True)
    running, reading = rig.backend.decode(job(rig, 3, 90)), rig.backend.decode(long)
    turns_taken = [(bool(next(running).ids), next(reading).prefilled) for _ in range(5)]
    assert turns_taken == [(True, done) for done in (16, 16, 16, 32, 32)]  # The first chunk is one graph.
    long.cancelled.set()
    assert list(reading) == []
    running.close()
    assert list(rig.backend.decode(replace(long, cancelled=Event())))[-1].cached == 32
