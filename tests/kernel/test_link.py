"""The link between ranks: its test at load, the way out when that fails, and the scope of its loads and stores."""

import re

import pytest

from monokernel.backends.cuda import link
from monokernel.backends.cuda.arguments import Launch, Link
from monokernel.backends.cuda.plan import multi_token, plan_ranks
from monokernel.backends.cuda.source import decode_program
from monokernel.errors import BackendError
from tests.support.specs import make_spec

from .emulator import EmulatorRuntime
from .nvrtc import compile_program
from .test_compile import H100

SPEC = make_spec(kv_heads=2)


def open_two(monkeypatch, spoil=None):
    """`spoil(cards, monkeypatch)` breaks them."""
    cards = [EmulatorRuntime(sms=2), EmulatorRuntime(sms=2)]
    monkeypatch.setattr(link, "TEST_ROUNDS", 10)
    if spoil:
        spoil(cards, monkeypatch)
    return link.open_link(cards, plan_ranks(SPEC, [card.gpu for card in cards]))


def no_peer_access(cards, monkeypatch):
    cards[1].peer_access = False


def lost_stores(cards, monkeypatch):
    """What the second card sends to the first goes elsewhere."""
    real, elsewhere = link.Inboxes.argument, cards[0].peer_memory(1 << 16)

    def argument(self, rank):
        own = real(self, rank)
        if rank and own.inbox_count > 1:
            own.inboxes[0] = elsewhere.data_ptr()
        return own

    monkeypatch.setattr(link.Inboxes, "argument", argument)


def stale_data(cards, monkeypatch):
    """The first card's memory has words with the right tag before any is sent."""
    real = cards[0].peer_memory
    monkeypatch.setattr(cards[0], "peer_memory", lambda size: real(size).fill_(0x11))


def test_a_sound_link_is_in_device_memory_and_timed(monkeypatch):
    opened, reason = open_two(monkeypatch)
    assert (opened.memory, reason) == ("device", None)
    assert opened.exchange_seconds > 0


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(no_peer_access, "no peer access"), (lost_stores, "rank 0 waited 1.5 s"), (stale_data, "rank 0 received wrong")],
)
def test_any_other_goes_through_the_host_and_says_why(monkeypatch, spoil, cause):
    opened, reason = open_two(monkeypatch, spoil)
    assert opened.memory == "host"
    assert cause in reason


def test_a_card_that_never_answers_is_refused_in_time(monkeypatch):
    def silence(cards, monkeypatch):
        monkeypatch.setattr(link, "TEST_SECONDS", 0.3)
        cards[1].absent_block = 0

    with pytest.raises(BackendError, match=r"can't reach each other: peer access failed.*through host memory rank 0"):
        open_two(monkeypatch, silence)


def inbox_accesses(ptx):
    """The instructions whose address comes from one of a launch's pointers to an inbox."""
    pointers = range(Launch.link.offset, Launch.link.offset + Link.inbox_count.offset)
    lines = [
        (opcode, re.findall(r"%rd\d+|decode_param_0", rest), sum(map(int, re.findall(r"[+ ](\d+)\]?$", rest))), rest)
        for opcode, rest in re.findall(r"([a-z][\w.:]+)[ \t]+([^;\n]+);", ptx)
    ]
    offsets, tainted = {"decode_param_0": 0}, set()  # From the start of the launch; and what points into an inbox.
    for _ in range(2):  # A loop may use a register before the line that sets it.
        for opcode, (target, *sources), constant, rest in (line for line in lines if line[1]):
            base = next((offsets[source] + constant for source in sources if source in offsets), None)
            if opcode.startswith("ld.param") and base in pointers:
                tainted |= set(re.findall(r"%rd\d+", rest.partition("[")[0]))
            elif opcode.startswith(("add", "mov", "cvta", "selp", "mad")) and rest.startswith(target):
                offsets |= {} if base is None else {target: base}
                tainted |= {target} if tainted & {*sources} else set()
    return [opcode for opcode, _, _, rest in lines if tainted & {*re.findall(r"\[(%rd\d+)", rest)}]


def test_whatever_touches_an_inbox_has_system_scope():
    """Ranks on one card share their L2, so there a narrower scope would pass every other test."""
    ptx = compile_program(decode_program(multi_token(plan_ranks(SPEC, [H100] * 2))), H100.capability, ptx=True)
    accesses = inbox_accesses(ptx)
    assert set(accesses) == {"ld.relaxed.sys.global.u32", "st.relaxed.sys.global.u32"}
    assert len(accesses) == len(re.findall(r"\.sys\.global\.u32", ptx))  # None was missed.
