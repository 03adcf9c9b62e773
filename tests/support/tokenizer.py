"""A toy byte-level tokenizer. Ids 0-255 are the bytes themselves, so any text has a known encoding."""

import json
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VISIBLE = ["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
IDS = {token: 256 + index for index, token in enumerate(SPECIAL + VISIBLE)}
EOS = IDS["<|im_end|>"]
SIZE = 256 + len(IDS)

# ChatML, with tools and thinking marked as Qwen marks them.
TEMPLATE = """\
{% if tools %}
<|im_start|>system
Call one of {{ tools | tojson }} within <tool_call></tool_call>.<|im_end|>
{% endif %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}
{% endif %}"""


def byte_alphabet():
    """The character that spells each byte: itself if printable, else the next unused one from U+0100 up."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    spare = iter(sorted(character for character in alphabet if ord(character) > 255))
    return [chr(byte) if chr(byte) in alphabet else next(spare) for byte in range(256)]


def toy_tokenizer(size=SIZE):
    """Ids from SIZE up to `size` read as " w266", " w267" and so on; no text encodes to them."""
    spellings = [*byte_alphabet(), *IDS, *(f"Ġw{index}" for index in range(SIZE, size))]
    tokenizer = Tokenizer(models.BPE({spelling: index for index, spelling in enumerate(spellings)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in VISIBLE])
    return tokenizer


def save_tokenizer(folder, tokenizer=None, template=TEMPLATE, **config):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (tokenizer or toy_tokenizer()).save(str(folder / "tokenizer.json"))
    config = {"eos_token": "<|im_end|>", "bos_token": "<|endoftext|>", "chat_template": template, **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
