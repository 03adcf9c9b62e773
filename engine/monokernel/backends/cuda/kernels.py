"""A model's two decode kernels. The multi-token one takes longer to compile, so answers may begin without it."""

import logging
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from ...errors import BackendError, DeviceLostError
from .costs import DraftCosts
from .decoder import Decoder
from .plan import Plan
from .ranks import Ranks
from .runtime import Kernel, Runtime
from .self_check import check_equal_bits
from .source import decode_program
from .timing import MAILBOX_CONTEXT, place_mailboxes

_log = logging.getLogger("monokernel")


def compile_in_background(plan: Plan, runtime: Runtime) -> Future[Kernel]:
    """A process that ends sooner waits for it, so that the next one finds it cached."""
    pool = ThreadPoolExecutor(1, "monokernel-compile")
    build = pool.submit(runtime.compile, decode_program(plan))
    pool.shutdown(wait=False)
    return build


class Kernels:
    def __init__(self, ranks: Ranks, check: bool) -> None:
        self._ranks, self._check = ranks, check
        self.single = Decoder(ranks, ranks.plan)
        self.multi: Decoder | None = None
        self.costs = DraftCosts()
        self._coming: tuple[Future[Kernel], Plan, Mapping[str, Tensor]] | None = None

    def expect(self, build: Future[Kernel], plan: Plan, tensors: Mapping[str, Tensor]) -> None:
        """A multi-token kernel, in place of any earlier one."""
        self.multi, self._coming = None, (build, plan, tensors)

    @property
    def compiling(self) -> bool:
        return self._coming is not None and not self._coming[0].done()

    @property
    def built(self) -> bool:
        """Whether `adopt` has something to do, and would not wait."""
        return self._coming is not None and self._coming[0].done()

    def adopt(self, strict: bool = False) -> None:
        """Waits for the build, and takes it into use. The device must be idle.

        Unless `strict`, a kernel that fails to build or to pass its check is logged, and the other one goes on alone.
        """
        if self._coming is None:
            return
        (build, plan, tensors), self._coming = self._coming, None
        try:
            build.result()
            multi = Decoder(self._ranks, plan, tensors)
            if self._check:
                check_equal_bits(self._ranks, self.single, multi)
        except BackendError as error:
            if strict or isinstance(error, DeviceLostError):
                raise
            _log.warning("Decoding without speculation or batches: %s", error)
            return
        self.tune(multi)
        self.multi = multi

    def tune(self, decoder: Decoder) -> None:
        plan = decoder.plan
        if plan.tuning.mailbox_places > 1:
            scratch = self._ranks.empty_caches(min(MAILBOX_CONTEXT, self._ranks.context))
            place_mailboxes(decoder, scratch, plan.spec.vocab, plan.tuning.mailbox_places)
