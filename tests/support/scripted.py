"""A backend that says what a test tells it to, behind the real engine."""

import tempfile
import time

import torch

from monokernel import BackendError, Engine
from monokernel.backends.base import OPTIONAL_FIELDS, Tokens, Verdict
from monokernel.model.spec import Experts
from monokernel.request import Logprobs
from monokernel.text.codec import Codec

from .specs import changed, make_spec
from .tokenizer import EOS, TEMPLATE, save_tokenizer, toy_tokenizer

SPEC = make_spec(64, 160, 4, 2, 16, 320, rms_eps=1e-6)
ROUTED_SPECS = {
    "qwen3_moe": changed(SPEC, qk_norm=True, experts=Experts(96, count=12, active=3)),
    "gpt_oss": changed(
        SPEC,
        **dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias", "sinks"), True),
        windows=(7, 0),
        gate_limit=1.5,
        experts=Experts(96, count=12, active=3, router_bias=True),
    ),
}
_TOKENIZER = toy_tokenizer()


class ScriptedBackend:
    """`script` is an answer, or a function from the Job to one.

    An answer is text (a token per byte, then the end token), or an iterable of steps: a token id, an exception to
    raise, a threading.Event to wait for, or Tokens to yield as they are.
    `rate` is in tokens per second, and `batch` is tokens per yield.
    `judge(job, index, token)` gives the Verdict on each token of a job that speculates; by default, a token counts as
    drafted where the job's prediction has it at the same index, and as a rejection where that has another.
    A script that a job's grammar refuses ends in a BackendError.
    """

    name = "scripted"
    dtype = "bfloat16"
    supports = OPTIONAL_FIELDS

    def __init__(
        self,
        script="Hello!",
        *,
        rate=None,
        batch=1,
        context=8192,
        device="CPU",
        speculate=True,
        max_batch=1,
        judge=None,
    ):
        self.routed = None
        self.ngram_table = torch.zeros(1) if speculate else None
        self.max_batch, self.judge = max_batch, judge or _by_prediction
        self.script, self.rate, self.batch, self.context, self.device = script, rate, batch, context, device
        self.jobs = []
        self.produced = 0  # Tokens, over all jobs.
        self.running = 0  # Jobs.

    def decode(self, job):
        self.jobs.append(job)
        self.running += 1
        try:
            ids, times, verdicts = [], [], []
            index = -1
            for token in self._tokens(job):
                if isinstance(token, Tokens):
                    yield token
                    continue
                index += 1
                ids.append(token)
                verdicts.append(self.judge(job, index, token) if job.speculate else Verdict())
                times.append(time.perf_counter())
                if len(ids) == self.batch:
                    yield _batch(job, ids, times, verdicts, first=index < self.batch)
                    ids, times, verdicts = [], [], []
            if ids:
                yield _batch(job, ids, times, verdicts, first=index < self.batch)
        finally:
            self.running -= 1

    def _tokens(self, job):
        answer = self.script(job) if callable(self.script) else self.script
        start, count = time.perf_counter(), 0
        for step in [*_TOKENIZER.encode(answer).ids, EOS] if isinstance(answer, str) else answer:
            if isinstance(step, Exception):
                raise step
            if isinstance(step, Tokens):
                yield step
                continue
            if not isinstance(step, int):
                while not (step.wait(0.002) or job.cancelled.is_set()):
                    pass
                continue
            if self.rate and (early := start + count / self.rate - time.perf_counter()) > 0:
                job.cancelled.wait(early)
            if job.cancelled.is_set():
                return
            if job.grammar and not job.grammar.accept(step):
                raise BackendError(f"The grammar refuses the script's token {step}, at index {count}")
            count += 1
            self.produced += 1
            yield step
            if step in job.eos or count == job.max_tokens:
                return


def _by_prediction(job, index, token):
    return Verdict(job.prediction[index] == token, 1) if index < len(job.prediction) else Verdict()


def _batch(job, ids, times, verdicts, first):
    def scores(tokens, top):
        if top is None:
            return ()
        return [Logprobs(-0.5, tuple(((each + n) % job.vocab, -0.5 - n) for n in range(top))) for each in tokens]

    of_prompt = scores(job.prompt[1:], job.prompt_logprobs) if first else ()
    return Tokens(ids, times, 0, scores(ids, job.logprobs), verdicts, of_prompt)


def toy_codec(template=TEMPLATE, tokenizer=None, **config):
    with tempfile.TemporaryDirectory() as folder:
        return Codec(save_tokenizer(folder, tokenizer, template, **config))


def scripted_engine(backend="Hello!", *, template=TEMPLATE, **options):
    """An engine with the toy tokenizer. `backend` is a ScriptedBackend, or the script for one."""
    backend = backend if hasattr(backend, "decode") else ScriptedBackend(backend)
    return Engine(backend, toy_codec(template), SPEC, **{"model": "scripted", **options})
