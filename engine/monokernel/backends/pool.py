"""Shares the arena out. Conversations take memory as they grow, and the least recently used give it back.

A request that finds none waits. When all that are running wait, the youngest is parked in the host's memory.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from ..model.drafter import DrafterSpec
from ..model.spec import ModelSpec
from .arena import Arena, Arrangement, Extent

GRAIN = 256  # Positions. A capacity is a multiple of this, or the whole context.
MOST_CONVERSATIONS = 16  # Each costs a new prompt one comparison.
_CONTEXTS = 4  # The pool holds no more than this many whole ones, or one for each request of a batch.
_LEAST_HEADROOM, _HEADROOM_SHARE = 4, 4  # Where memory is free, a cache gets this many grains more, or a quarter.
_CHEAP_GRAINS = 2  # A conversation this short is prefilled again about as fast as others could be moved to keep it.
MOVED_BYTES = 4 << 30  # Of others' caches, beyond which evicting is preferred: some 20 ms at 1 TB/s.


@dataclass(eq=False)
class Tenant(Extent):
    running: bool = False
    promised: int = 0  # Positions that a running one keeps, filled or not.
    stalled: bool = False  # It has asked for memory, and got none.


T = TypeVar("T", bound=Tenant)


class Pool(Generic[T]):
    def __init__(
        self,
        spec: ModelSpec,
        context: int,
        devices: Sequence[torch.device],
        dtype: torch.dtype,
        room: int,
        batch: int = 1,
        drafter: DrafterSpec | None = None,
        pause: Callable[[], None] = lambda: None,
    ) -> None:
        """It takes one whole context, and up to half of what that leaves of `room` bytes on each device.

        `pause` makes the devices idle, and is called before anything is moved.
        """
        self._spec, self._context, self._devices, self._dtype, self.pause = spec, context, devices, dtype, pause
        self.arena = Arena(spec, devices, dtype, drafter)
        one = self.arena.size(context)
        self.arena.allocate(one + max(0, min((max(_CONTEXTS, batch) - 1) * one, (room - one) // 2)))
        self.idle: list[T] = []  # Least recently used first.
        self.running: list[T] = []  # Oldest first.

    def attach(self, drafter: DrafterSpec) -> None:
        """Gives each cache a second one, for a drafter. None may be running, and the idle ones are forgotten."""
        for tenant in list(self.idle):
            self.evict(tenant)
        old, new = self.arena, Arena(self._spec, self._devices, self._dtype, drafter)
        if new.size(self._context) <= old.total:
            new.allocate(old.total, old.buffers)
        else:
            old.buffers.clear()  # Both might not fit.
            try:
                new.allocate(new.size(self._context))
            except (MemoryError, RuntimeError):
                old.allocate(old.total)
                raise
        self.arena = new

    def fits(self, tenant: T, positions: int) -> bool:
        """Whether it could have these, if every idle one were evicted and the others gave up their headroom."""
        if not self.running:
            return True
        kept = (each for each in self.running if each is not tenant and each.offset is not None)
        return sum(map(self._least_size, kept)) + self._size(positions) <= self.arena.total

    def victims(self, tenant: T, positions: int) -> Iterator[T]:
        """The idle ones that must go for it to have these."""
        idle = [each for each in self.idle if each is not tenant]
        running = [each for each in self.running if each is not tenant]
        extra = len(idle) + len(running) + 1 - MOST_CONVERSATIONS
        lacking = self._size(positions) - self.arena.free - tenant.held
        for index, each in enumerate(idle):
            if index >= extra and lacking <= 0:
                return
            if index >= extra and not _is_cheap(each) and lacking <= sum(map(self._spare, idle[index:] + running)):
                return
            yield each
            lacking -= each.held

    def provide(self, tenant: T, positions: int, wanted: int | None = None, keep: T | None = None) -> None:
        """Gives it at least these positions, which must fit, and headroom up to `wanted` from what is then free.

        `keep` is an idle one that is not among its `victims`, and must stay.
        """
        tenant.promised, tenant.stalled = positions, False
        if tenant.offset is not None and positions <= tenant.capacity:
            return
        for each in list(self.victims(tenant, positions)):
            self.evict(each)
        while victim := self._instead_of(arrangement := self._arrange(tenant, positions, wanted), tenant, keep):
            self.evict(victim)
        self.arena.place(arrangement)

    def grow(self, tenant: T, positions: int) -> bool:
        """For a running one. After False it must leave its cache alone, and ask again once the others have run."""
        parked = tenant.offset is None
        if not parked and positions <= tenant.capacity:
            tenant.promised = positions
            return True
        if parked and any(each.stalled for each in self._before(tenant)):
            return False
        if self.fits_when_paused(tenant, positions):
            self.provide(tenant, positions)
            return True
        tenant.stalled = True
        resident = [each for each in self.running if each.offset is not None]
        if not parked and tenant is resident[-1] and all(each.stalled for each in resident):
            self.pause()
            self.arena.park(tenant)
        return False

    def fits_when_paused(self, tenant: T, positions: int) -> bool:
        """The others go on filling until the pause, which is spared them where it would be no use."""
        if not self.fits(tenant, positions):
            return False
        self.pause()
        return self.fits(tenant, positions)

    def start(self, tenant: T) -> None:
        if tenant in self.idle:
            self.idle.remove(tenant)
        self.running.append(tenant)
        tenant.running = True

    def release(self, tenant: T) -> None:
        """It becomes the most recently used, if it holds anything in the arena."""
        (self.running if tenant.running else self.idle).remove(tenant)
        tenant.running, tenant.stalled, tenant.promised = False, False, 0
        self.idle.append(tenant)
        if tenant.offset is None or not tenant.filled:
            self.evict(tenant)

    def evict(self, tenant: T) -> None:
        self.idle.remove(tenant)
        self.arena.remove(tenant)

    def _arrange(self, tenant: T, positions: int, wanted: int | None) -> Arrangement:
        arena, least = self.arena, self._capacity(positions)
        room, size = arena.free + tenant.held, arena.size(least)
        trims: dict[Extent, int] = {}
        for each in (*self.idle, *self.running):
            if room >= size:
                break
            if each is not tenant and (spare := self._spare(each)):
                trims[each], room = self._least_capacity(each), room + spare
        if not (tenant.held or trims or wanted) and size <= (gap := arena.widest_gap()):
            room = gap  # A first token is not to wait while others make way for mere headroom.
        capacity = self._capacity(wanted or positions + max(_LEAST_HEADROOM * GRAIN, positions // _HEADROOM_SHARE))
        if arena.size(capacity) > room:
            capacities = range(least, capacity, GRAIN)
            capacity = capacities[bisect_right(capacities, room, key=arena.size) - 1]
        return arena.arrange(tenant, capacity, trims)

    def _instead_of(self, arrangement: Arrangement, tenant: T, keep: T | None) -> T | None:
        """The least recently used, if it is better evicted than others moved so. A large one never is."""
        moved = sum([self._size(each.filled) for each in arrangement.moves if each is not tenant])
        oldest = next((each for each in self.idle if each is not keep), None) if moved else None
        return oldest if oldest and (_is_cheap(oldest) or moved > max(MOVED_BYTES, 2 * oldest.held)) else None

    def _before(self, parked: T) -> list[T]:
        """Those that get memory first: all in the arena, and the older of the parked."""
        place = self.running.index(parked)
        return [each for index, each in enumerate(self.running) if index < place or each.offset is not None]

    def _capacity(self, positions: int) -> int:
        return min(self._context, max(1, -(-positions // GRAIN)) * GRAIN)

    def _size(self, positions: int) -> int:
        return self.arena.size(self._capacity(positions))

    def _least_capacity(self, tenant: T) -> int:
        return self._capacity(max(tenant.filled, tenant.promised))

    def _spare(self, tenant: T) -> int:
        return tenant.held - self._least_size(tenant)

    def _least_size(self, tenant: T) -> int:
        return 0 if tenant.offset is None else self.arena.size(self._least_capacity(tenant))


def _is_cheap(tenant: Tenant) -> bool:
    return tenant.filled <= _CHEAP_GRAINS * GRAIN
