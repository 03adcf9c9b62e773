import subprocess
import sys
import tracemalloc
from itertools import repeat
from types import SimpleNamespace

import pytest

from monokernel import ContextLengthError, Engine, Request, RequestError
from monokernel.backends.base import Tokens
from monokernel.runtime.engine import engine_from_weights
from monokernel.runtime.internals import stream_samples, warm_up_text
from monokernel.text.tokenizer import Tokenizer
from monokernel.weights.random import RandomWeights
from tests.support.scripted import SPEC, ScriptedBackend, scripted_engine
from tests.support.specs import changed
from tests.support.tokenizer import EOS, SIZE

DAYS = "The days of the week: Monday, Tuesday, Wednesday,"


def test_importing_the_package_does_not_import_pytorch():
    program = "import sys, monokernel; monokernel.Request; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"


@pytest.mark.parametrize("max_tokens", [None, 10**9])
def test_an_answer_ends_when_the_context_is_full(max_tokens):
    result = scripted_engine(ScriptedBackend(repeat(97), context=10)).generate(Request([1] * 7, max_tokens=max_tokens))
    assert (result.text, result.finish_reason, result.prompt_tokens) == ("aaa", "length", 7)


def test_the_longest_prompt_leaves_room_for_one_token():
    engine = scripted_engine(ScriptedBackend(context=10))
    assert engine.generate(Request("x" * 9, raw=True)).text == "H"
    with pytest.raises(ContextLengthError, match=r"^This model's maximum context length is 10 tokens.*has 10 tokens"):
        engine.stream(Request("x" * 10, raw=True))


@pytest.mark.parametrize("prompt", ["", [320], [5, -1]])
def test_a_prompt_that_the_backend_could_not_run_is_refused(prompt):
    with pytest.raises(RequestError) as refusal:
        scripted_engine().stream(Request(prompt, raw=True))
    assert refusal.value.field == "prompt"


def test_ignore_eos_runs_past_the_end_token():
    result = scripted_engine([97, EOS, 98, 99]).generate(Request("Hi", ignore_eos=True, max_tokens=3))
    assert (result.text, result.finish_reason) == ("ab", "length")


def test_padding_rows_are_masked_and_have_no_text():
    backend = ScriptedBackend([97, 310, 98, EOS])
    assert scripted_engine(backend).generate("Hi").text == "ab"
    assert backend.jobs[0].vocab == SIZE < SPEC.vocab


def test_a_stop_string_ends_the_work_and_the_count_at_its_token():
    backend = ScriptedBackend("one two three four", batch=5)
    result = scripted_engine(backend).generate(Request("Hi", stop="tw", logprobs=0))
    assert (result.text, bytes(result.token_ids), result.finish_reason) == ("one ", b"one tw", "stop")
    assert (len(result.logprobs), backend.produced) == (6, 10)


def test_samples_share_one_tokenising_and_those_that_wait_build_nothing_for_their_stop_strings(monkeypatch):
    engine, encoded = scripted_engine("ab"), []
    encode = Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda *arguments: encoded.append(1) or encode(*arguments))
    request = Request("Hi", stop="a" * 200_000, seed=5)
    with engine.exclusive():
        tracemalloc.start()
        streams = stream_samples(engine, request, 32)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert (len(encoded), peak < 2_000_000) == (1, True)
    assert [list(stream)[-1].result.seed for stream in streams] == list(range(5, 37))


def test_after_the_warm_up_no_request_indexes_the_vocabulary(monkeypatch):
    engine = scripted_engine("7")
    warm_up_text(engine)
    monkeypatch.delattr("monokernel.text.tokenizer.tokenizers.Tokenizer")
    monkeypatch.delattr("monokernel.text.grammar.compiler.Compiler")
    assert engine.generate(Request("What is <|im_end|>?", regex="7")).content == "7"


def test_timings_follow_the_host_s_clock(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr("monokernel.runtime.generation.time", SimpleNamespace(perf_counter=lambda: clock.now))

    class Timed(ScriptedBackend):
        def decode(self, job):
            clock.now = 100.5
            yield Tokens([1, 2], [100.25, 100.5], cached=3)
            clock.now = 102.25  # Delivered later than it was chosen.
            yield Tokens([3, 4, 5], [100.75, 101.0, 101.25])

    spec = changed(SPEC, windows=(0, 12))
    engine = Engine(Timed(device="NVIDIA H100 80GB HBM3"), None, spec)
    deltas = list(engine.stream(Request([0] * 10, max_tokens=5)))
    result = deltas[-1].result
    assert [moment for delta in deltas for moment in delta.times] == [0.25, 0.5, 0.75, 1.0, 1.25]
    assert (result.first_token_ms, result.tokens_per_second, result.cached_tokens) == (500, 2, 3)
    values = sum(spec.parameters_per_token + spec.kv_values_per_token(position) for position in range(10, 14))
    assert result.bandwidth_share == pytest.approx(2 * values / 2 / 3.35e12, abs=0)


def test_one_token_or_an_unknown_device_gives_no_rate():
    engine = scripted_engine()
    assert engine.generate(Request("Hi", max_tokens=1)).tokens_per_second is None
    assert engine.generate("Hi").bandwidth_share is None


def test_random_weights_run_on_token_ids_and_are_labelled():
    engine = engine_from_weights(RandomWeights(SPEC), name="tiny", backend="pytorch", context=64)
    assert (engine.info.real_weights, engine.info.vocab) == (False, 320)
    assert len(engine.generate(Request([1, 2, 3], max_tokens=5)).token_ids) == 5
    with pytest.raises(RequestError, match="no tokenizer"):
        engine.stream("Hi")


@pytest.mark.real_model
class TestRealModel:
    @pytest.mark.parametrize("content", ["Hi", [{"type": "text", "text": "Hi", "cache_control": {}}]])
    def test_chat(self, real_engine, content):
        result = real_engine.generate(Request([{"role": "user", "content": content}], max_tokens=16))
        assert (result.text, result.finish_reason) == ("Hello! How can I help you today?", "stop")
        assert result.prompt_tokens == 31

    @pytest.mark.parametrize(
        ("prompt", "options", "text", "reason"),
        [
            (DAYS, {"stop": "day, Fri"}, " Thurs", "stop"),
            (DAYS, {"stop": "Friday, X"}, " Thursday, Friday,", "length"),
            ("🦊" * 6, {"max_tokens": 6}, "🦊🦊", "length"),
            ("🦊" * 6, {}, "🦊\ufffd", "length"),
        ],
    )
    def test_streamed_text(self, real_engine, prompt, options, text, reason):
        deltas = list(real_engine.stream(Request(prompt, raw=True, **{"max_tokens": 4, **options})))
        assert "".join(delta.text for delta in deltas) == deltas[-1].result.text == text
        assert deltas[-1].result.finish_reason == reason

    def test_a_seed_fixes_the_text_and_a_drawn_one_is_reported(self, real_engine):
        def sample(seed):
            return real_engine.generate(
                Request("My", raw=True, temperature=1.5, max_tokens=5, seed=seed, prefix_cache=False)
            )

        assert sample(0).text == sample(0).text != sample(1).text
        drawn = sample(None)
        assert sample(drawn.seed).text == drawn.text

    def test_an_over_long_prompt_is_refused_and_the_next_request_works(self, real_engine):
        with pytest.raises(ContextLengthError, match="This model's maximum context length is 8192"):
            real_engine.stream(" word" * 8200)
        assert real_engine.generate(Request(DAYS, raw=True, max_tokens=1)).text == " Thursday"


def test_a_prediction_reaches_the_backend_as_plain_text_and_its_verdicts_are_counted():
    backend = ScriptedBackend("abcde", batch=2)
    deltas = list(scripted_engine(backend).stream(Request("Hi", prediction="abXd")))
    result = deltas[-1].result
    assert backend.jobs[0].prediction == list(b"abXd")
    assert [drafted for delta in deltas for drafted in delta.drafted] == [True, True, False, True, False, False]
    assert (result.speculated, result.steps) == (True, 3)
    assert (result.accepted_prediction_tokens, result.rejected_prediction_tokens) == (3, 1)


def test_a_stop_string_inside_a_step_still_counts_that_step():
    assert scripted_engine("abcde").generate(Request("Hi", prediction="abcde", stop="c")).steps == 1


@pytest.mark.parametrize(("engine_does", "request_does"), [(True, False), (False, True)])
def test_either_switch_turns_speculation_off_and_then_a_prediction_is_refused(engine_does, request_does):
    engine = scripted_engine(ScriptedBackend("abc", speculate=engine_does))
    result = engine.generate(Request("Hi", speculate=request_does))
    assert (engine.info.speculation, result.speculated, result.steps) == (engine_does, False, 4)
    with pytest.raises(RequestError, match="speculation") as raised:
        engine.stream(Request("Hi", speculate=request_does, prediction="abc"))
    assert raised.value.field == "prediction"


@pytest.mark.parametrize("prediction", [[320], [-1], [1] * 8193, "x" * 500_000, 7, [True], ["a"]], ids=range(7))
def test_a_prediction_that_the_backend_could_not_use_is_refused(prediction):
    with pytest.raises(RequestError) as raised:
        scripted_engine().stream(Request("Hi", prediction=prediction))
    assert raised.value.field == "prediction"


def test_an_fp8_cache_reaches_the_backend_and_is_named(tiny_model):
    def scores(**options):
        with Engine.load(tiny_model, backend="pytorch", weights="fp8", **options) as engine:
            result = engine.generate(Request(list(range(40)), max_tokens=1, prompt_logprobs=0))
            return engine.info.kv, [each.chosen for each in result.prompt_logprobs]

    (no_format, plain), (format, rounded) = scores(), scores(kv="fp8")
    assert (no_format, format) == (None, "fp8")
    assert plain != rounded == pytest.approx(plain, abs=0.3)
    for options, message in (({"kv": "int4"}, "use fp8"), ({"kv": "fp8", "backend": "compiled"}, "leave --kv out")):
        with pytest.raises(RequestError, match=message):
            Engine.load("./never/looked/at", **options)
