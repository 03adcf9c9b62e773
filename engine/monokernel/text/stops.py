"""Finds any of many stop strings in text that arrives in pieces, in linear time (Aho-Corasick)."""

from collections import deque
from collections.abc import Iterable


class StopMatcher:
    """The text ends before the stop string that completes first; of several that complete together, the longest.

    Libraries for this search whole texts. A stream must also know how much to hold back: the state's depth.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        # A state is a prefix of some stop string; state 0 is the empty one.
        self._next: list[dict[str, int]] = [{}]
        self._depth = [0]
        self._matched = [0]  # The length of the longest stop string that ends the state's prefix.
        for stop in stops:
            self._insert(stop)
        self._fallback = [0] * len(self._next)  # The longest proper suffix that is also a state.
        self._link()
        self._state = 0
        self._held: deque[str] = deque()
        self.stopped = False

    def feed(self, text: str) -> str:
        """The text that can no longer be part of a stop string. Feed nothing more once `stopped`."""
        if not self._state and self._next[0].keys().isdisjoint(text):
            return text
        for character in text:
            self._held.append(character)
            self._state = self._advance(self._state, character)
            if length := self._matched[self._state]:
                self.stopped = True
                return self._release(keep=length)
        return self._release(keep=self._depth[self._state])

    def flush(self) -> str:
        """At the end of the text: what was held back in vain."""
        return "" if self.stopped else self._release(keep=0)

    def _release(self, keep: int) -> str:
        return "".join([self._held.popleft() for _ in range(len(self._held) - keep)])

    def _advance(self, state: int, character: str) -> int:
        while state and character not in self._next[state]:
            state = self._fallback[state]
        return self._next[state].get(character, 0)

    def _insert(self, stop: str) -> None:
        state = 0
        for depth, character in enumerate(stop, 1):
            state = self._next[state].setdefault(character, len(self._next))
            if state == len(self._next):
                self._next.append({})
                self._depth.append(depth)
                self._matched.append(0)
        self._matched[state] = len(stop)

    def _link(self) -> None:
        shallowest_first = deque(self._next[0].values())
        while shallowest_first:
            state = shallowest_first.popleft()
            for character, child in self._next[state].items():
                self._fallback[child] = fallback = self._advance(self._fallback[state], character)
                self._matched[child] = self._matched[child] or self._matched[fallback]
                shallowest_first.append(child)
