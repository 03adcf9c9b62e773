"""The tokenizer, templates and end tokens that a GGUF file's metadata gives."""

from pathlib import Path

import pytest
from tokenizers import Tokenizer

from monokernel import Engine, Request
from monokernel.model.config import Config
from monokernel.weights.gguf.header import Header
from tests.support.tokenizer import EOS, IDS, SIZE, byte_alphabet
from tests.weights.gguf_writer import TokenType, vocabulary, write_gguf

TEXT = "I'M HTTPServer's 12345+=x;\n//  é"


def tokenizer_of(**values):
    from monokernel.weights.gguf.tokenizer import Vocabulary

    metadata = {key if "." in key else f"tokenizer.ggml.{key}": value for key, value in values.items()}
    return Vocabulary(Header(Path("model.gguf"), Config(metadata), {})).tokenizer()


@pytest.mark.real_model
def test_a_real_vocabulary_encodes_as_its_own_tokenizer(real_model):
    found = tokenizer_of(**vocabulary(real_model, 49152), pre="smollm")
    expected = Tokenizer.from_file(str(real_model / "tokenizer.json"))
    for text in (Path(__file__).read_text(), f"<|im_start|>a\n\n12  3{TEXT}日本語🙂<|im_end|>\r\n"):
        assert found.encode(text).ids == expected.encode(text).ids


@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        ("default", "I|'|M| HTTPServer|'|s| |123|45|+=|x|;|\n|//| | é"),
        ("gpt-2", "I|'|M| HTTPServer|'s| 12345|+=|x|;|\n|//| | é"),
        ("smollm", "I|'|M| HTTPServer|'s| |1|2|3|4|5|+=|x|;|\n|//| | é"),
        ("llama-bpe", "I|'M| HTTPServer|'s| |123|45|+=|x|;\n|//| | é"),
        ("qwen2", "I|'M| HTTPServer|'s| |1|2|3|4|5|+=|x|;\n|//| | é"),
        ("qwen35", "I|'M| HTTPServer|'s| |1|2|3|4|5|+=|x|;\n|//| | é"),
        ("deepseek-v3", "I|'M| HTTPServer|'s| |123|45|+=|x|;\n|//| | é"),
        ("tekken", "I|'M| HTTPServer|'s| |1|2|3|4|5|+=|x|;\n//| | é"),
        ("gpt-4o", "I'M| HTTPServer's| |123|45|+=|x|;\n//| | é"),
    ],
)
def test_each_pre_tokenizer_cuts_where_its_models_do(name, pieces):
    tokenizer = tokenizer_of(model="gpt2", pre=name, tokens=byte_alphabet(), token_type=[1] * 256)
    assert "|".join(TEXT[start:end] for _, (start, end) in tokenizer.pre_tokenizer.pre_tokenize_str(TEXT)) == pieces


@pytest.mark.parametrize(("name", "ids"), [("llama-bpe", [257, 256]), ("qwen2", [97, 98])])
def test_llama_3_takes_whole_words_and_a_bos(name, ids):
    tokens, kinds = [*byte_alphabet(), "ab", "<s>"], [TokenType.NORMAL] * 257 + [TokenType.CONTROL]
    tokenizer = tokenizer_of(model="gpt2", pre=name, tokens=tokens, token_type=kinds, bos_token_id=257)
    assert tokenizer.encode("ab").ids == ids


def test_sentencepiece_joins_by_score_and_falls_back_to_bytes():
    pieces = {"▁": 0, "a": 0, "b": 0, "c": 0, "ab": -2, "bc": -1, "▁a": -3, "▁▁": -9, "▁▁▁": -9, "▁▁▁▁": -9}
    kinds = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.BYTE] + [TokenType.NORMAL] * len(pieces)
    tokens, scores = ["<unk>", "<s>", "<0x0A>", *pieces], [0.0] * 3 + list(map(float, pieces.values()))
    tokenizer = tokenizer_of(model="llama", tokens=tokens, scores=scores, token_type=kinds, bos_token_id=1)
    encoded = tokenizer.encode("abc\n     b")
    assert encoded.tokens == ["<s>", "▁a", "bc", "<0x0A>", "▁▁▁▁", "▁", "b"]
    assert tokenizer.decode(encoded.ids) == "abc\n     b"


def test_templates_end_tokens_and_sampling_come_from_the_file(tiny_model, tmp_path):
    metadata = {
        "tokenizer.ggml.eos_token_id": 7,
        "tokenizer.ggml.eot_token_id": 8,
        "tokenizer.ggml.token_type": [1] * 256 + [3] * 3 + [4] * (SIZE - 259) + [5] * (320 - SIZE),
        "tokenizer.chat_template": "{{ bos_token }}<think>{{ messages[0].content }}",
        "general.sampling.temp": 0.7,
        "general.sampling.top_k": 20,
    }
    with Engine.load(write_gguf(tiny_model, tmp_path / "model.gguf", metadata=metadata), context=64) as engine:
        assert (engine.info.vocab, engine.info.defaults.temperature, engine.info.defaults.top_k) == (SIZE, 0.7, 20)
        chat = Request([{"role": "user", "content": "a"}])
        assert engine.encode(chat) == [IDS["<|endoftext|>"], IDS["<think>"], ord("a")]
        ends = {token: engine.generate(Request("a", max_tokens=2, logit_bias={token: 100})) for token in (7, 8, EOS, 9)}
    assert [result.finish_reason for result in ends.values()] == ["stop", "stop", "stop", "length"]
