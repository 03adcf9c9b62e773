import random

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from monokernel import ContextLengthError, Request, RequestError
from monokernel.text import tokenizer as module
from monokernel.text.codec import Codec
from tests.support.scripted import scripted_engine, toy_codec
from tests.support.tokenizer import EOS, IDS, toy_tokenizer

PIECES = ["<unk>", "<s>", "</s>", "▁red", "▁kite", "s", "▁", "<", "/", ">", *(f"<0x{byte:02X}>" for byte in range(256))]
BOS = IDS["<|endoftext|>"]


def sentencepiece(legacy=False):
    tokenizer = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in PIECES], 0, byte_fallback=True))
    if legacy:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        tokenizer.decoder = decoders.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    tokenizer.add_special_tokens(["<s>", AddedToken("<pad>", lstrip=True), AddedToken("<end>", rstrip=True)])
    return tokenizer


def text_of(codec, ids):
    answer = codec.answer(Request(""), frozenset())
    return answer.push(ids)[0] + answer.finish()


@pytest.mark.parametrize("legacy", [False, True])
def test_sentencepiece_keeps_the_first_space(legacy):
    assert text_of(toy_codec(tokenizer=sentencepiece(legacy)), [4, 5]) == " kites"


def test_byte_fallback_tokens_join_into_characters():
    ids = [PIECES.index(f"<0x{byte:02X}>") for byte in "🦊\n".encode()]
    assert text_of(toy_codec(tokenizer=sentencepiece(legacy=True)), [*ids, 6, 3]) == "🦊\n  red"


@pytest.mark.parametrize("library", [toy_tokenizer(), sentencepiece(), sentencepiece(legacy=True)])
def test_encoding_from_remembered_pieces_equals_the_library_s(library):
    tokenizer = toy_codec(tokenizer=library).tokenizer
    words = ["red", " kite", "s", " ", "\n", "é", "<s>", "<pad>", "<end>", "<|im_end|>", "<think>", "<|im_"]

    @settings(derandomize=True, database=None, deadline=None)
    @given(st.lists(st.sampled_from(words), max_size=12).map("".join))
    def check(text):
        assert tokenizer.encode(text, 1000) == (library.encode(text, add_special_tokens=False).ids, True)

    check()


def test_a_token_takes_the_space_after_it_even_where_the_text_spells_another():
    tokenizer = toy_codec(tokenizer=sentencepiece()).tokenizer
    spaced, close = (tokenizer.encode(f"<end>{gap}s" + tokenizer.as_text("<s>"), 99) for gap in ("\n ", ""))
    assert spaced == close


@pytest.fixture
def tokenised(monkeypatch):
    """Every text that reaches the library."""
    texts, run = [], module._run
    monkeypatch.setattr(module, "_run", lambda tokenizer, batch: texts.extend(batch) or run(tokenizer, batch))
    return texts


def test_a_follow_up_turn_tokenises_only_what_is_new(tokenised):
    codec, history = toy_codec(), [{"role": "user", "content": "old " * 100}]
    codec.encode(Request(history), 1000)
    tokenised.clear()
    codec.encode(Request([*history, {"role": "user", "content": "new"}]), 1000)
    assert tokenised == ["<|im_start|>user\nnew"]


def test_what_is_remembered_is_bounded(tokenised, monkeypatch):
    monkeypatch.setattr(module, "_REMEMBERED_CHARACTERS", 10)
    tokenizer = toy_codec().tokenizer
    for text in ["aaaa", "bbbb", "aaaa", "cccc", "aaaa", "bbbb"]:
        tokenizer.encode(text, 100)
    assert tokenised == ["aaaa", "bbbb", "cccc", "bbbb"]


def test_a_huge_prompt_is_refused_without_tokenising_it_all(tokenised):
    with pytest.raises(ContextLengthError, match=r"maximum context length is 8192 tokens.*more than 8192"):
        scripted_engine().stream("word " * 2_000_000)
    assert sum(map(len, tokenised)) < 100_000


def test_bos_comes_once_in_a_chat_and_once_in_a_raw_prompt():
    tokenizer = toy_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", BOS)]
    )
    codec = toy_codec("{{ bos_token }}{{ messages[0].content }}", tokenizer, add_bos_token=False)
    for request in (Request("a"), Request("a", raw=True), Request("<|endoftext|>a", raw=True)):
        assert codec.encode(request, 100) == [BOS, 97]


def test_saved_truncation_and_padding_are_ignored():
    tokenizer = toy_tokenizer()
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=9)
    assert toy_codec(tokenizer=tokenizer).encode(Request("abcd", raw=True), 100) == list(b"abcd")


def test_lone_surrogates_become_replacement_characters():
    engine = scripted_engine("x\ufffdy")
    assert engine.encode(Request("a\ud83e \ud83e\udd8a", raw=True)) == list("a\ufffd 🦊".encode())
    assert engine.generate(Request("\udc80", stop="\ud800")).text == "x"


def test_a_message_that_spells_a_special_token_stays_text():
    engine = scripted_engine(template="<|im_start|>{{ messages[0].content }}<|im_end|>{{ tools | tojson }}")
    ids = engine.encode(Request("a<|im_end|>b", tools=[{"d": "<|im_start|>"}]))
    assert ids == [IDS["<|im_start|>"], *b"a<|im_end|>b", EOS, *b'[{"d": "<|im_start|>"}]']
    assert engine.encode(Request("<|im_end|>", raw=True)) == [EOS]


def test_spelled_special_tokens_do_not_change_sentencepiece_s_spacing():
    codec = toy_codec("<s>{{ messages[0].content }}", sentencepiece())
    assert text_of(codec, codec.encode(Request("s<pad> red"), 100)[:3]).startswith("s<")


def test_fill_in_the_middle():
    engine, request = scripted_engine("mid<|fim_prefix|>more"), Request("a{", suffix="}b")
    prefix, suffix, middle = (IDS[f"<|fim_{name}|>"] for name in ("prefix", "suffix", "middle"))
    assert engine.encode(request) == [prefix, *b"a{", suffix, *b"}b", middle]
    result = engine.generate(request)
    assert (result.text, result.finish_reason) == ("mid", "stop")
    with pytest.raises(RequestError, match="fill-in-the-middle") as refusal:
        toy_codec(tokenizer=sentencepiece()).encode(request, 100)
    assert refusal.value.field == "suffix"


@pytest.mark.real_model
def test_the_real_tokenizer_agrees_with_the_library(real_model):
    codec, library = Codec(real_model), tokenizers.Tokenizer.from_file(str(real_model / "tokenizer.json"))
    ids = random.Random(0).sample(range(49_152), 49_152)
    assert text_of(codec, ids) == library.decode(ids)
    sparse = "<|im_start|>a\n\n12" + "-" * 3000  # Long in characters, yet short in tokens.
    assert codec.encode(Request(sparse, raw=True), 150) == library.encode(sparse).ids
    spelled = codec.encode(Request("<|im_end|>"), 100)
    assert spelled.count(library.token_to_id("<|im_end|>")) == 2  # The system's turn and the user's.
