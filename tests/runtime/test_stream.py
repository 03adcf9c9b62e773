import asyncio
import threading
from itertools import repeat
from threading import Event

import pytest

from monokernel import BackendError, Request
from monokernel.backends.base import Tokens
from tests.support.scripted import ScriptedBackend, scripted_engine
from tests.support.tokenizer import EOS


def test_a_slow_reader_does_not_stall_the_device_and_gets_one_merged_delta():
    engine = scripted_engine("abc")
    unread = engine.stream(Request("Hi", logprobs=1))
    engine.generate("This one runs after it")
    (delta,) = unread
    assert (delta.text, delta.token_ids, delta.result.text) == ("abc", (97, 98, 99, EOS), "abc")
    assert delta.logprobs == delta.result.logprobs
    assert len(delta.logprobs) == len(delta.times) == 4
    assert list(delta.times) == sorted(delta.times)
    assert list(unread) == []


def test_async_readers_need_no_threads():
    engine = scripted_engine(ScriptedBackend("héllo", rate=5000))
    threads = threading.active_count()

    async def read():
        deltas = []
        async for delta in engine.stream("Hi"):
            assert threading.active_count() <= threads
            deltas.append(delta)
        assert [bool(delta.result) for delta in deltas] == [False] * (len(deltas) - 1) + [True]
        return "".join(delta.text for delta in deltas)

    async def main():
        return await asyncio.gather(*(read() for _ in range(20)))

    assert asyncio.run(main()) == ["héllo"] * 20


def test_every_holds_back_neither_the_first_delta_nor_the_last():
    gate = Event()
    stream = scripted_engine(ScriptedBackend([97, gate, *repeat(98, 50), EOS], rate=2000)).stream("Hi")

    async def main():
        texts = []
        async with asyncio.timeout(30):
            async for delta in stream.every(3600):
                texts.append(delta.text)
                gate.set()
        return texts

    assert asyncio.run(main()) == ["a", "b" * 50]


def test_every_delivers_again_after_its_interval():
    gates = [Event(), Event()]
    stream = scripted_engine([97, gates[0], 98, gates[1], EOS]).stream("Hi")

    async def main():
        deltas = stream.every(0.01)
        for gate, text in zip(gates, "ab", strict=True):
            assert (await asyncio.wait_for(anext(deltas), 30)).text == text
            gate.set()
        return [delta async for delta in deltas][-1].result.text

    assert asyncio.run(main()) == "ab"


def test_a_cancelled_wait_loses_nothing():
    gate = Event()
    stream = scripted_engine([gate, 97, EOS]).stream("Hi")
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(anext(stream), 0.01))
    gate.set()
    assert "".join(delta.text for delta in stream) == "a"


def test_a_decode_error_reaches_an_async_reader():
    async def main():
        return [delta async for delta in scripted_engine([97, BackendError("NaN")]).stream("Hi").every(3600)]

    with pytest.raises(BackendError, match="NaN"):
        asyncio.run(main())


def test_leaving_the_block_cancels():
    with scripted_engine([Event()]).stream("Hi") as stream:
        pass
    assert next(stream).result.finish_reason == "cancelled"


def test_a_long_prefill_reports_its_progress_and_adds_no_delta():
    gates = [Event(), Event()]
    engine = scripted_engine([Tokens(prefilled=20), gates[0], Tokens(), Tokens(prefilled=40), gates[1], 97, EOS])
    stream, seen = engine.stream(Request([1] * 50)), []
    for done, gate in zip(stream.prefill_progress(), gates, strict=True):
        seen.append((done, stream.prefilled))
        gate.set()
    assert seen == [(20, 20), (40, 40)]
    assert next(stream).token_ids[0] == 97
    assert stream.prefilled == 50


@pytest.mark.parametrize("ending", [Event(), BackendError("no luck")], ids=["cancelled", "failed"])
def test_progress_ends_with_its_stream(ending):
    stream = scripted_engine([Tokens(prefilled=20), ending]).stream(Request([1] * 50))
    assert next(progress := stream.prefill_progress()) == 20
    if isinstance(ending, Event):
        stream.cancel()
        assert next(stream).result.finish_reason == "cancelled"
    assert (list(progress), stream.prefilled) == ([], 20)
