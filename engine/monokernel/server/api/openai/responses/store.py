"""The latest responses, in memory, for `previous_response_id`."""

from collections import OrderedDict
from threading import Lock
from typing import NamedTuple

from ...core import limits
from ...core.errors import ApiError

ID_PREFIX = "resp_"


class Stored(NamedTuple):
    """As JSON, whose size is known and which the garbage collector need not walk."""

    response: bytes
    conversation: bytes  # All messages up to and including the answer, so that none needs an earlier one to stay.

    @property
    def size(self) -> int:
        return len(self.response) + len(self.conversation)


class Store:
    """The one that was used longest ago goes first."""

    def __init__(self, id_tag: str = "") -> None:
        self.id_prefix = ID_PREFIX + id_tag
        self._entries: OrderedDict[str, Stored] = OrderedDict()
        self._bytes = 0
        self._lock = Lock()

    def put(self, response_id: str, entry: Stored) -> None:
        with self._lock:
            self._entries[response_id] = entry
            self._bytes += entry.size
            while len(self._entries) > limits.STORED_RESPONSES or self._bytes > limits.STORED_BYTES:
                self._bytes -= self._entries.popitem(last=False)[1].size

    def get(self, response_id: str) -> Stored | None:
        with self._lock:
            if response_id in self._entries:
                self._entries.move_to_end(response_id)
            return self._entries.get(response_id)

    def delete(self, response_id: str) -> bool:
        with self._lock:
            entry = self._entries.pop(response_id, None)
            self._bytes -= entry.size if entry else 0
            return entry is not None


def not_stored(response_id: str, status: int, param: str | None = None, code: str | None = None) -> ApiError:
    message = (
        f"The response {response_id[:80]!r} was not found. Only the latest that had store on are kept, until the "
        "server stops; send the whole conversation as input."
    )
    return ApiError(status, message, param=param, code=code)
