"""The drafter on scripted answers. tests/cuda/test_sharing.py holds the kernel to the same drafts."""

import random

import pytest
import torch

from monokernel import Engine, Request
from monokernel.backend import Job
from monokernel.drafting import CERTAIN, NOMINAL_PRICE, Drafter, Price
from monokernel.request import Sampling
from monokernel.successors import empty_successors

VOCAB = 5000


@pytest.fixture
def successors():
    return empty_successors(VOCAB, torch.device("cpu"))


def verdicts(successors, prompt, answer, prediction=(), price=NOMINAL_PRICE):
    drafter = Drafter(Job(prompt, len(answer), Sampling(), VOCAB, prediction=prediction), successors, price)
    return [drafter.judge(token) for token in answer]


def marks(*arguments, **options):
    return "".join("d" if verdict.drafted else "." for verdict in verdicts(*arguments, **options))


def test_a_copy_of_the_prompt_is_drafted_once_it_is_recognised(successors):
    assert marks(successors, [*range(100, 130), 7], list(range(100, 126))) == "..ddd.ddddddd.ddddddd.ddd."


def test_the_longest_match_wins_and_then_the_latest(successors):
    assert marks(successors, [1, 2, 3, 4, 50, 9, 4, 60, 1, 2, 3, 4], [50, 0]) == "d."
    assert marks(successors, [1, 2, 3, 50, 9, 1, 2, 3, 60, 8, 1, 2, 3], [60, 0]) == "d."


def test_a_tree_tries_several_successors_at_once(successors):
    for _ in range(3):
        for second in (2, 3):
            verdicts(successors, [9], [1, second, 0, 0], price=Price(CERTAIN * 8, 0, 0))
    for second in (2, 3):
        assert marks(successors.clone(), [1], [second, 7, 7, 7, 7, 7], price=Price(0, 0, 0))[0] == "d"


def test_a_pair_has_its_own_successor_which_outlasts_one_exception(successors):
    for before, successor in [(5, 50)] * 2 + [(5, 51)] + [(6, 60), (7, 70)] * 3:
        verdicts(successors, [before, 1], [successor, 0, 0], price=Price(CERTAIN * 8, 0, 0))
    assert marks(successors.clone(), [5, 1], [50, 0]) == "d."
    assert marks(successors.clone(), [8, 1], [50, 0]) == ".."


def test_drafts_after_a_steps_fourth_token_have_their_own_price(successors):
    text = list(range(12))
    assert marks(successors, [99], text, text, Price(0, 0, CERTAIN)) == "ddd." * 3


def test_a_prediction_keeps_its_place_among_repeated_lines(successors):
    """After the change, the last tokens match the end of every line, and only nearness tells which."""
    lines = [[100 + line, *range(10, 20)] for line in range(6)]
    prediction = [token for line in lines for token in line]
    answer = [*prediction[:24], 999, *prediction[25:]]
    assert marks(successors, [7], answer, prediction) == "ddddddd." * 3 + ".." + "ddddddd." * 5


def test_drafts_that_keep_missing_are_given_up(successors):
    draws = random.Random(0)
    answer, prediction = ([draws.randrange(VOCAB) for _ in range(count)] for count in (2000, 4000))
    wasted = [verdict.predicted > 0 for verdict in verdicts(successors, [7], answer, prediction)]
    assert sum(wasted[:100]) > 0
    assert sum(wasted) < 20


def test_nothing_is_drafted_at_a_price_that_no_gain_pays(successors):
    text = list(range(20))
    assert set(marks(successors, [7], text, text, Price(7 * CERTAIN, 0, 0))) == {"."}


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_pytorch_backend_counts_drafts_and_writes_the_same_text(tiny_model, temperature):
    options = {"max_tokens": 24, "ignore_eos": True, "temperature": temperature, "seed": 1, "prefix_cache": False}
    with Engine.load(tiny_model, backend="pytorch") as engine:
        plain = engine.generate(Request("Hi", speculate=False, **options))
        drafted = engine.generate(Request("Hi", prediction=plain.token_ids, **options))
    assert drafted.token_ids == plain.token_ids
    assert (plain.steps, drafted.steps, drafted.accepted_prediction_tokens) == (24, 3, 21)
