"""The replicas as the front sees them: which are ready, how busy, and which one takes a request."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress

from ..api.core.errors import UnavailableError
from ..settings import ServerError
from .affinity import Clues, Homes
from .cluster import Handle
from .metrics import Totals
from .worker import REPORT_SECONDS, Report

_log = logging.getLogger(__name__)

# A conversation stays until its replica has this many more requests than another, or a batch more if that is larger.
_IMBALANCE = 4
_SCRAPE_SECONDS = 2


class Replica:
    def __init__(self, index: int, handle: Handle) -> None:
        self.index, self.handle = index, handle
        self.report: Report | None = None  # The latest, while its process lives.
        self.has_served = False
        self.requests: set[asyncio.Task[None]] = set()
        self.chosen_at = 0.0  # For a conversation that had no replica.

    @property
    def ready(self) -> bool:
        return self.report is not None and self.report.engine is not None

    def has_room(self, least_requests: int) -> bool:
        report, requests = self.report, len(self.requests)
        if report is None or requests >= report.places:
            return False
        return requests - least_requests < max(_IMBALANCE, report.max_batch)

    def cut_requests(self) -> None:
        for task in self.requests:
            task.cancel()


class Pool:
    def __init__(self, address: str) -> None:
        self.replicas: list[Replica] = []
        self.error: Exception | None = None
        self.closed = False
        self.totals = Totals()
        self._address, self._homes = address, Homes()

    @property
    def loaded(self) -> bool:
        return any(replica.ready for replica in self.replicas)

    async def close(self) -> None:
        self.closed = True
        for replica in self.replicas:
            replica.cut_requests()

    def choose(self, clues: Clues, generates: bool) -> Replica:
        if self.error is not None:
            raise UnavailableError(f"The model is unavailable: {self.error}")
        ready = {replica.index: replica for replica in self.replicas if replica.ready}
        if not ready:
            stage = next((replica.report.stage for replica in self.replicas if replica.report), "Starting replicas")
            raise UnavailableError(f"The model is still loading ({stage}).")
        if clues.owner in ready:  # Any other replica says that the response was not found.
            return ready[clues.owner]
        chosen = min(ready.values(), key=lambda replica: (len(replica.requests), replica.chosen_at))
        if generates:
            home = self._homes.find(clues.prefixes) if clues.follow_up else None
            if home in ready and ready[home].has_room(len(chosen.requests)):
                chosen = ready[home]
            else:
                chosen.chosen_at = time.monotonic()
            self._homes.remember(clues.prefixes, chosen.index)
        return chosen

    async def metrics(self) -> bytes:
        async def refresh(replica: Replica) -> None:
            with suppress(Exception):  # Its last report will do.
                self.totals.update(replica.index, await replica.handle.report.remote())

        if asked := [asyncio.create_task(refresh(replica)) for replica in self.replicas if replica.report]:
            _, late = await asyncio.wait(asked, timeout=_SCRAPE_SECONDS)
            for task in late:
                task.cancel()
        return self.totals.render({replica.index for replica in self.replicas if replica.ready})

    async def watch(self, handles: Sequence[Handle]) -> None:
        """Until it is cancelled. It raises if a replica fails before it has ever served, as a failed load does."""
        self.replicas = [Replica(index, handle) for index, handle in enumerate(handles)]
        await asyncio.gather(*map(self._watch, self.replicas))

    async def _watch(self, replica: Replica) -> None:
        """A call waits for the replica's process, or for its replacement, and raises as soon as that dies."""
        while True:
            try:
                async for report in replica.handle.options(stream=True).reports.remote():
                    self._take(replica, report)
            except ServerError:
                raise
            except Exception as error:
                if not replica.has_served:
                    raise ServerError(f"Replica {replica.index} did not start: {error}") from error
            if replica.report is not None:
                _log.warning("Replica %d died, with %d requests open", replica.index, len(replica.requests))
            replica.report = None
            replica.cut_requests()
            await asyncio.sleep(REPORT_SECONDS)

    def _take(self, replica: Replica, report: Report) -> None:
        last, was_ready, replica.report = replica.report, replica.ready, report
        self.totals.update(replica.index, report)
        if report.error and not replica.has_served:
            raise ServerError(report.error)
        if report.error and not (last and last.error):
            _log.warning("Replica %d failed, and will be replaced: %s", replica.index, report.error)
        if replica.ready and not was_ready:
            _log.info("Replica %d is ready: %s", replica.index, report.engine)
            first, replica.has_served = not replica.has_served, True
            if first and all(each.has_served for each in self.replicas):
                _log.info("Ready: replicas: %d; no playground; API at %s/v1", len(self.replicas), self._address)
