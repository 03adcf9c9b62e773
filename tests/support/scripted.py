"""A backend that says what a test tells it to, behind the real engine."""

import tempfile
import time

from monokernel import Engine
from monokernel.backend import Tokens
from monokernel.request import Logprobs
from monokernel.spec import ModelSpec, Rope
from monokernel.text.codec import Codec

from .tokenizer import EOS, TEMPLATE, save_tokenizer, toy_tokenizer

SPEC = ModelSpec(
    hidden=64,
    intermediate=160,
    layers=2,
    heads=4,
    kv_heads=2,
    head_dim=16,
    vocab=320,
    max_positions=32_768,
    rms_eps=1e-6,
    rope=Rope(tuple(10_000 ** (-pair / 8) for pair in range(8))),
    windows=(0, 0),
)
_TOKENIZER = toy_tokenizer()


class ScriptedBackend:
    """`script` is an answer, or a function from the Job to one.

    An answer is text (a token per byte, then the end token), or an iterable of steps: a token id, an exception to
    raise, or a threading.Event to wait for. `rate` is in tokens per second, and `batch` is tokens per yield.
    """

    name = "scripted"
    dtype = "bfloat16"

    def __init__(self, script="Hello!", *, rate=None, batch=1, context=8192, device="CPU"):
        self.script, self.rate, self.batch, self.context, self.device = script, rate, batch, context, device
        self.jobs = []
        self.produced = 0  # Tokens, over all jobs.
        self.running = False

    def decode(self, job):
        self.jobs.append(job)
        self.running = True
        try:
            ids, times = [], []
            for token in self._tokens(job):
                ids.append(token)
                times.append(time.perf_counter())
                if len(ids) == self.batch:
                    yield _batch(job, ids, times)
                    ids, times = [], []
            if ids:
                yield _batch(job, ids, times)
        finally:
            self.running = False

    def _tokens(self, job):
        answer = self.script(job) if callable(self.script) else self.script
        start, count = time.perf_counter(), 0
        for step in [*_TOKENIZER.encode(answer).ids, EOS] if isinstance(answer, str) else answer:
            if isinstance(step, Exception):
                raise step
            if not isinstance(step, int):
                while not (step.wait(0.002) or job.cancelled.is_set()):
                    pass
                continue
            if self.rate and (early := start + count / self.rate - time.perf_counter()) > 0:
                job.cancelled.wait(early)
            if job.cancelled.is_set():
                return
            count += 1
            self.produced += 1
            yield step
            if step in job.eos or count == job.max_tokens:
                return


def _batch(job, ids, times):
    def scores(token):
        return Logprobs(-0.5, tuple(((token + rank) % job.vocab, -0.5 - rank) for rank in range(job.logprobs)))

    return Tokens(ids, times, logprobs=() if job.logprobs is None else [scores(token) for token in ids])


def toy_codec(template=TEMPLATE, tokenizer=None, **config):
    with tempfile.TemporaryDirectory() as folder:
        return Codec(save_tokenizer(folder, tokenizer, template, **config))


def scripted_engine(backend="Hello!", *, template=TEMPLATE, **options):
    """An engine with the toy tokenizer. `backend` is a ScriptedBackend, or the script for one."""
    backend = backend if hasattr(backend, "decode") else ScriptedBackend(backend)
    return Engine(backend, toy_codec(template), SPEC, **{"model": "scripted", **options})
