"""An answer's text, as its tokens arrive."""

import codecs
from collections.abc import Callable, Container, Iterable, Sequence

from .stops import StopMatcher


class AnswerText:
    """Works on bytes, so each token is read once, and the text is the same however the tokens are grouped."""

    def __init__(self, token_bytes: Callable[[int], bytes], hidden: Container[int], stops: Iterable[str]) -> None:
        self._token_bytes, self._hidden = token_bytes, hidden
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = StopMatcher(stops)

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    def push(self, ids: Sequence[int]) -> tuple[str, int]:
        """The text that is now certain, and how many of `ids` belong to the answer: fewer after a stop string."""
        pieces = []
        for count, token in enumerate(ids, 1):
            if token not in self._hidden:
                pieces.append(self._stops.feed(self._utf8.decode(self._token_bytes(token))))
                if self._stops.stopped:
                    return "".join(pieces), count
        return "".join(pieces), len(ids)

    def finish(self) -> str:
        """What was held back. A character that was cut short becomes U+FFFD."""
        if self.stopped:
            return ""
        return self._stops.feed(self._utf8.decode(b"", final=True)) + self._stops.flush()
