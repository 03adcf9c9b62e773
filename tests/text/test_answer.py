from hypothesis import example, given, settings
from hypothesis import strategies as st

from monokernel import Request
from monokernel.text.answer import AnswerText
from tests.support.scripted import ScriptedBackend, scripted_engine, toy_codec
from tests.support.tokenizer import EOS, IDS, toy_tokenizer

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=300)
LETTERS = st.sampled_from("aab é🦊\ufffd")
STOPS = st.lists(st.text(LETTERS, min_size=1, max_size=5), max_size=6)
# Whole characters, and stray bytes that are not UTF-8.
DATA = st.lists(LETTERS.map(str.encode) | st.sampled_from([b"a", b"\xf0\x9f", b"\x80"]), max_size=30).map(b"".join)


def whole_text(data, stops):
    """The definition, with no care for speed."""
    text = data.decode(errors="replace")
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)], True
    return text, False


def cut(items, sizes):
    pieces = []
    while items:
        size = sizes[len(pieces) % len(sizes)]
        pieces.append(items[:size])
        items = items[size:]
    return pieces


SIZES = st.lists(st.integers(1, 7), min_size=1)


@SEEDED
@given(DATA, STOPS, SIZES, SIZES)
@example(b"aaab", ["aab"], [1], [1])
@example(b"ab ab", ["ab a", "b "], [4], [1])
@example(b"aab", ["aaa", "ab", "b"], [1], [2])
def test_streamed_text_equals_whole_text_for_any_split_and_stops(data, stops, token_sizes, batch_sizes):
    tokens = cut(data, token_sizes)
    answer, streamed = AnswerText(tokens.__getitem__, (), stops), ""
    for batch in cut(range(len(tokens)), batch_sizes):
        if not answer.stopped:
            streamed += answer.push(batch)[0]
    assert (streamed + answer.finish(), answer.stopped) == whole_text(data, stops)


@SEEDED
@given(st.text(LETTERS, max_size=20), STOPS)
def test_only_the_start_of_a_stop_string_is_held_back(text, stops):
    answer = AnswerText(lambda token: text.encode(), (), stops)
    released, _ = answer.push([0])
    if not answer.stopped:
        starts = [start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in stops)]
        assert released == text[: min(starts, default=len(text))]


@settings(SEEDED, max_examples=60)
@given(DATA, STOPS, st.integers(1, 9))
def test_the_engine_streams_what_its_result_holds(data, stops, batch):
    with scripted_engine(ScriptedBackend([*data, EOS], batch=batch)) as engine:
        deltas = list(engine.stream(Request([1], stop=stops)))
    assert "".join(delta.text for delta in deltas) == deltas[-1].result.text == whole_text(data, stops)[0]


def test_thousands_of_stop_strings_work_and_an_empty_one_is_no_stop():
    stops = ["", *(f"<{number}>" for number in range(5000))]
    assert scripted_engine("a<5000>b<4999>c").generate(Request("Hi", stop=stops)).text == "a<5000>b"


def test_a_special_token_is_hidden_but_works_as_a_stop_string():
    engine = scripted_engine("a<|im_start|>b")
    assert engine.generate("Hi").text == "ab"
    result = engine.generate(Request("Hi", stop="<|im_start|>"))
    assert (result.text, result.finish_reason) == ("a", "stop")


def test_structural_tokens_are_shown_even_if_marked_special():
    tokenizer = toy_tokenizer()
    tokenizer.add_special_tokens(["<think>", "<tool_call>"])
    answer = toy_codec(tokenizer=tokenizer).answer(Request("Hi"), frozenset())
    assert answer.push([IDS["<think>"], IDS["<tool_call>"]])[0] == "<think><tool_call>"
