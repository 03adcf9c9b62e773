"""A GGUF file's vocabulary, templates and end tokens, as the tokenizer's files that its model would have."""

from dataclasses import dataclass
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ...model.config import Config
from .header import Header, inconsistent

_KEY = "tokenizer.ggml."
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file has room for few end tokens, and its model may use these too.
_ENDS = {"<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"}
_OWN_ENDS = {"gemma3": {"<end_of_turn>"}, "gemma4": {"<eos>", "<turn|>", "<|tool_response>"}, "phi3": {"<|end|>"}}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_SPACE = "\u2581"  # As SentencePiece spells it.
_LONGEST_PIECE = 512  # That SentencePiece can be trained to make.


@dataclass(frozen=True)
class _Words:
    """How a byte-level vocabulary cuts text before it merges. A file has only a name for this."""

    patterns: tuple[str, ...]  # Each cuts the pieces that the one before left.
    whole: bool = False  # A piece that is in the vocabulary is one token, whatever the merges say.
    bos: bool = False  # Where the file does not say.


def _pattern(words: str, digits: str, after_signs: str = "", letters: str = r"\p{L}") -> tuple[str]:
    return (rf"{words}|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n{after_signs}]*|{_SPACES}",)


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SUFFIX, _LEAD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ANY_CASE = rf"{_SUFFIX}|{_LEAD}\p{{L}}+"
_BY_CASE = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_WORDS = {
    name: words
    for names, words in {
        ("default",): _Words((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
        ("gpt-2",): _Words((_GPT2,)),
        ("smollm", "starcoder", "refact"): _Words((r"\p{N}", _GPT2)),
        ("llama-bpe", "llama3", "llama-v3", "falcon3"): _Words(_pattern(_ANY_CASE, "{1,3}"), whole=True, bos=True),
        ("dbrx", "smaug-bpe", "glm4"): _Words(_pattern(_ANY_CASE, "{1,3}")),
        ("qwen2", "deepseek-r1-qwen"): _Words(_pattern(_ANY_CASE, "")),
        ("qwen35",): _Words(_pattern(rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+", "", letters=r"\p{L}\p{M}")),
        ("deepseek-v3",): _Words(_DEEPSEEK),
        ("tekken",): _Words(_pattern("|".join(_BY_CASE), "", "/"), whole=True, bos=True),
        ("gpt-4o",): _Words(_pattern("|".join(f"{word}{_SUFFIX}?" for word in _BY_CASE), "{1,3}", "/")),
    }.items()
    for name in names
}


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self._file, self._metadata, self._architecture = header.file, header.metadata, header.architecture
        self._tokens: list[str] = _listed(header.metadata, "tokens", str)
        self._kinds: list[int] = _listed(header.metadata, "token_type", int, len(self._tokens))

    def tokenizer(self) -> Tokenizer:
        metadata, size = self._metadata, len(self._tokens)
        while size and self._kinds[size - 1] == TokenType.UNUSED:  # They only pad the embedding.
            size -= 1
        ids = {token: index for index, token in enumerate(self._tokens[:size])}
        if len(ids) < size:
            raise inconsistent(self._file, "its vocabulary has a token twice")
        match kind_of_model := metadata.get(f"{_KEY}model"):
            case "gpt2":
                tokenizer, adds_bos = self._byte_level(ids)
            case "llama":
                tokenizer, adds_bos = self._sentencepiece(ids, self._merges_by_score(ids)), True
            case "gemma4":
                tokenizer, adds_bos = self._sentencepiece(ids, self._merges(ids)), True
            case _:
                raise metadata.wrong(f"{_KEY}model", "a kind of tokenizer that is read: gpt2, llama or gemma4")
        added = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        strips = (self._architecture, kind_of_model) == ("phi3", "llama")  # Phi-3's take the white space after them.
        tokenizer.add_tokens(
            [
                AddedToken(
                    token,
                    special=kind != TokenType.USER_DEFINED,
                    normalized=False,
                    rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
                )
                for token, kind in zip(self._tokens, self._kinds, strict=True)
                if kind in added
            ]
        )
        if metadata.flag(f"{_KEY}add_bos_token", adds_bos) and (bos := self._id("bos")) is not None:
            first = {"id": "bos", "ids": [bos], "tokens": [self._tokens[bos]]}
            tokenizer.post_processor = processors.TemplateProcessing("bos $A", "bos $A $B", [first])
        return tokenizer

    def tokenizer_config(self) -> dict[str, Any]:
        named = {name: self._tokens[index] for name, key in _NAMED.items() if (index := self._id(key)) is not None}
        keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
        templates = [{"name": name, "template": self._metadata.get(key)} for name, key in keys.items()]
        return named | {"chat_template": [entry for entry in templates if entry["template"]]}

    def generation_config(self) -> dict[str, Any]:
        ends = {index for key in ("eos", "eot", "eom") if (index := self._id(key)) is not None}
        named = _ENDS | _OWN_ENDS.get(self._architecture, set())
        ends |= {i for i, token in enumerate(self._tokens) if token in named and self._kinds[i] != TokenType.NORMAL}
        given = {name: self._metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
        options = {name: round(value, 6) if type(value) is float else value for name, value in given.items()}
        samples = any(given[name] is not None for name in given if name != "repetition_penalty")
        return options | {"do_sample": samples, "eos_token_id": sorted(ends)}

    def _byte_level(self, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
        name = self._metadata.get(f"{_KEY}pre", "default")
        if not isinstance(name, str) or name not in _WORDS:
            raise self._metadata.wrong(f"{_KEY}pre", f"a pre-tokenizer that is read: {', '.join(_WORDS)}")
        words = _WORDS[name]
        tokenizer = Tokenizer(models.BPE(ids, self._merges(ids), ignore_merges=words.whole))
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in words.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*cuts, to_bytes]), decoders.ByteLevel()
        return tokenizer, words.bos

    def _merges(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        merges = [merge.partition(" ")[::2] for merge in _listed(self._metadata, "merges", str)]
        if wrong := next((pair for pair in merges if not ids.keys() >= {*pair, "".join(pair)}), None):
            raise inconsistent(self._file, f"its vocabulary lacks a token of the merge {' '.join(wrong)[:80]!r}")
        return merges

    def _merges_by_score(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours that make the token of the highest score, and of equals the leftmost.

        Runs of spaces often have equal scores. With longer left parts first, one run grows before the next begins.
        """
        scores = _listed(self._metadata, "scores", float, len(self._tokens))
        pieces = [token for token, index in ids.items() if self._kinds[index] == TokenType.NORMAL]
        cuts = ((token[:at], token[at:]) for token in pieces for at in range(1, min(len(token), _LONGEST_PIECE)))
        merges = [(left, right) for left, right in cuts if left in ids and right in ids]
        return sorted(merges, key=lambda pair: (-scores[ids["".join(pair)]], -len(pair[0])))

    def _sentencepiece(self, ids: dict[str, int], merges: list[tuple[str, str]]) -> Tokenizer:
        unknown = None if (index := self._id("unknown")) is None else self._tokens[index]
        tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
        prefixed = self._metadata.flag(f"{_KEY}add_space_prefix", True)
        steps = [normalizers.Prepend(_SPACE)] * prefixed + [normalizers.Replace(" ", _SPACE)]
        tokenizer.normalizer = normalizers.Sequence(steps)
        back = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(back + [decoders.Strip(" ", 1)] * prefixed)
        return tokenizer

    def _id(self, name: str) -> int | None:
        key = f"{_KEY}{name}_token_id"
        index: int | None = self._metadata.get(key)
        if index is not None and (type(index) is not int or not 0 <= index < len(self._tokens)):
            raise self._metadata.wrong(key, f"the id of one of its {len(self._tokens):,} tokens")
        return index


def _listed(metadata: Config, name: str, kind: type, length: int | None = None) -> list[Any]:
    """An array's entries are all of one type."""
    values = metadata.get(_KEY + name, [] if length is None else None)
    if not isinstance(values, list) or not isinstance(next(iter(values), kind()), kind):
        raise metadata.wrong(_KEY + name, f"a list of {kind.__name__}")
    if length not in (None, len(values)):
        raise metadata.wrong(_KEY + name, f"one entry for each of {length:,} tokens")
    return values
