"""Small models for the kernel's tests, and what PyTorch makes of them."""

from dataclasses import dataclass, replace

import torch

from monokernel.backends.base import Job
from monokernel.backends.cuda.backend import KernelBackend
from monokernel.backends.cuda.costs import DraftCosts
from monokernel.backends.cuda.runtime import CudaRuntime
from monokernel.backends.cuda.sequence import Sequence
from monokernel.backends.sampling import Sampler
from monokernel.errors import BackendError
from monokernel.model.spec import ModelSpec
from monokernel.reference.cache import recurrent_state
from monokernel.reference.model import Model, cache_shape
from monokernel.request import Sampling
from monokernel.weights.random import RandomWeights

# Only the rounding of each product's input differs: 2**-8 in BF16 and 2**-11 in FP16, grown over two layers.
TOLERANCE = {"bfloat16": 0.02, "float16": 0.003}
EVERY_PART = {"qkv_bias": True, "out_bias": True, "mlp_bias": True, "qk_norm": True}
# A limit this low clamps many gates.
GPT_OSS = {"qkv_bias": True, "out_bias": True, "mlp_bias": True, "sinks": True, "gate_limit": 0.8, "windows": (5, 0)}
PLAIN = {"speculate": False, "max_batch": 1}  # Spares compiling the multi-token kernel.

# The GPU as it is, and posing as a consumer card: the portable producer, a short ring, and few SMs.
CARDS = {"gpu": {}, "small card": {"capability": (8, 6), "shared_bytes": 99 * 1024, "sms": 28}}


def gpu_as(card):
    runtime = CudaRuntime()
    limits = {name: min(limit, getattr(runtime.gpu, name)) for name, limit in CARDS[card].items()}
    runtime.gpu = replace(runtime.gpu, **limits)
    return runtime


@dataclass(frozen=True)
class Edited(RandomWeights):
    """Random weights, passed through `edit_layer(index, layer)` and `edit_head(head)`, which work in place."""

    edit_layer: object = None
    edit_head: object = None

    def layer(self, index, device, dtype):
        layer = super().layer(index, device, dtype)
        if self.edit_layer:
            self.edit_layer(index, layer)
        return layer

    def head(self, device, dtype):
        head = super().head(device, dtype)
        if self.edit_head:
            self.edit_head(head)
        return head


def sharpen_attention(index, layer):
    """Random heads attend almost evenly, which would hide a lost or repeated position."""
    layer.qkv.mul_(1.5)
    layer.out.mul_(3)


@dataclass(frozen=True)
class Widened:
    """The same 16-bit weights, as FP32."""

    weights: object
    stored: torch.dtype

    @property
    def spec(self):
        return self.weights.spec

    def __getattr__(self, name):
        def read(*arguments):
            part = getattr(self.weights, name)(*arguments[:-1], self.stored)
            if name == "expert":
                return {key: matrix.float() for key, matrix in part.items()}
            if name != "layer":
                return part.float()
            return replace(part, **{key: value.float() for key, value in vars(part).items() if value is not None})

        return read


def random_tokens(spec, count, seed=0):
    return torch.randint(spec.vocab, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def poisoned_caches(backend):
    """One for each rank. A read of any position that was never written spoils the result."""
    caches = backend.ranks.empty_caches(backend.context)
    for cache in caches:
        cache.view(torch.int16).fill_(-1)  # NaN in FP8 too.
        recurrent_state(backend.plan.spec, cache).zero_()
    return caches


def recording(backend, job, prefilled=0):
    """A Sequence for the job, and the logits that it will leave for each position from `prefilled`."""
    caches, vocab = poisoned_caches(backend), backend.plan.spec.vocab
    long_rope = backend.plan.spec.is_long(len(job.prompt))
    if prefilled:
        backend.prefill.run(job.prompt[:prefilled], caches, 0, job.cancelled, long_rope=long_rope)
    logits = torch.full((len(job.prompt) + job.max_tokens - 1 - prefilled, vocab), torch.nan, device=caches[0].device)
    sequence = Sequence(job, caches, prefilled, vocab, logits)
    sequence.long_rope = long_rope
    return sequence, logits


def forced_logits(backend, tokens, prefilled=0, step_tokens=1):
    """The kernel's logits at each position from `prefilled`, given the true tokens before it."""
    sequence, logits = recording(backend, Job(tokens, 1, Sampling(), backend.plan.spec.vocab), prefilled)
    (backend.kernels.multi if step_tokens > 1 else backend.kernels.single).run([sequence], step_tokens)
    return logits


def masked_choices(job, rows, slots):
    """What sampling gives from each row of logits, among that slot's ids."""
    sampler, ids = Sampler(replace(job, grammar=None), torch.device("cpu")), torch.arange(job.vocab)
    return [
        sampler.choose(row - 1e9 * ~torch.isin(ids, torch.tensor(slot))) for row, slot in zip(rows, slots, strict=True)
    ]


def divergence(exact, logits):
    """KL(exact || logits) at each position."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    exact, logits = (x.to(device).double().log_softmax(-1) for x in (exact, logits))
    return (exact.exp() * (exact - logits)).sum(-1).cpu()


class Rig:
    """With `max_batch` it has the multi-token kernel too, and speculates at fixed costs."""

    def __init__(self, weights, runtime, context=256, max_batch=None, drafter=None, check=False, ranks=None, **tuning):
        self.weights = RandomWeights(weights) if isinstance(weights, ModelSpec) else weights
        self.spec, self.runtime = self.weights.spec, runtime[0] if isinstance(runtime, list) else runtime
        sharing = {"max_batch": max_batch, "costs": DraftCosts()} if max_batch else PLAIN
        patient = (
            {} if self.runtime.device.type == "cuda" else {"max_polls": 50_000}
        )  # A deadlock then fails in seconds.
        tuning = {"fed_tokens": 4, "mailbox_places": 1, "one_pass": True, **patient} | tuning
        options = {"runtime": runtime, "tuning": tuning, "drafter": drafter, "check": check, "ranks": ranks, **sharing}
        self.backend = KernelBackend(self.weights, context, **options)
        self.backend.finish_loading()

    def reference_logits(self, tokens, first=0):
        device = self.runtime.device
        model = Model(Widened(self.weights, getattr(torch, self.backend.dtype)), device, torch.float32, len(tokens))
        cache = torch.zeros(cache_shape(self.spec, len(tokens)), device=device)
        return model.logits(model.forward(torch.tensor(tokens, device=device), cache, 0)[first:])

    def worst_error(self, tokens, prefilled=0):
        """The largest relative error of any position's logits."""
        got, want = forced_logits(self.backend, tokens, prefilled), self.reference_logits(tokens, prefilled)
        return float(((got - want).norm(dim=-1) / want.norm(dim=-1)).max())

    def job(self, prompt, max_tokens, sampling=None, **options):
        options = {"vocab": self.spec.vocab, "prefix_cache": False} | options
        return Job(prompt, max_tokens, sampling or Sampling(), **options)

    def generate(self, *arguments, **options):
        return [token for batch in self.backend.decode(self.job(*arguments, **options)) for token in batch.ids]


def together(rig, jobs, joins=None, leaves=None):
    """Advances the jobs in turn, as the scheduler does. Job i joins in round joins[i], and leaves after leaves[i]."""
    streams, texts, round = {}, [[] for _ in jobs], 0
    joins, leaves = joins or [0] * len(jobs), leaves or {}
    while streams or round <= max(joins):
        streams |= {index: rig.backend.decode(jobs[index]) for index, start in enumerate(joins) if start == round}
        for index, stream in list(streams.items()):
            try:
                texts[index] += next(stream).ids
            except StopIteration:
                del streams[index]
            except BackendError as error:
                texts[index] = error
            if leaves.get(index) == round:
                stream.close()
        round += 1
    return texts
