"""The Python API: loads a model, and starts requests in order of arrival."""

import copy
import weakref
from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event
from typing import Self, cast

from ..backends import select
from ..backends.base import Backend, ForeignSpec, Job, wait_for_full_speed
from ..errors import DeviceLostError, RequestError, UnsupportedError
from ..gpus import peak_bandwidth
from ..model.config import Config
from ..model.families import read_spec
from ..model.generation_config import Defaults
from ..model.kv import with_kv
from ..model.placement import ONE_CARD, Placement
from ..model.precision import quantised_spec, weights_name
from ..model.spec import ModelSpec
from ..options import BASELINES, Progress
from ..quantise.at_load import check_format, quantise
from ..request import Request, Result
from ..text.answer import AnswerText
from ..text.chat import too_long
from ..text.codec import FILES, Codec
from ..weights.base import Weights
from ..weights.drafter_store import NONE, DrafterChoice
from ..weights.hub import Source, locate
from ..weights.int4_store import find_int4
from ..weights.quantised_checkpoint import open_checkpoint
from ..weights.random import RandomWeights
from .fallback import Fallback, build_baseline, needs_own_class
from .generation import Generation
from .info import Info, device_label
from .preflight import as_likely_stored, check_foreign_memory, check_memory
from .scheduler import Scheduler
from .stream import Stream


class Engine:
    """Make one with `Engine.load`. Its methods may be called from any thread."""

    def __init__(
        self,
        backend: Backend,
        text: Codec | None,
        spec: ModelSpec | ForeignSpec,
        *,
        model: str = "",
        defaults: Defaults | None = None,
        real_weights: bool = True,
        stored_format: str | None = None,
        note: str | None = None,
        max_queue: int = 64,
        source: Source | None = None,
        drafter_choice: str | Path | None = None,
        placement: Placement = ONE_CARD,
    ) -> None:
        """Without `text`, prompts are token ids and answers have no text."""
        self._backend, self._text, self._spec, self._source = backend, text, spec, source
        self._drafter_choice = drafter_choice
        self._watcher: Callable[[Request | None], None] = lambda request: None
        self._defaults = defaults = defaults or Defaults()
        self._vocab = min(spec.vocab, text.tokenizer.size) if text else spec.vocab
        self._eos = (defaults.eos | text.eos) if text else defaults.eos
        ours, kernel = spec if isinstance(spec, ModelSpec) else None, backend.name == "monokernel"
        gpus, ranks = placement.gpus, placement.ranks_for(ours) if ours and kernel else 1
        peak = peak_bandwidth(backend.device) if ours else None  # A share of it needs the size of the cache.
        self.info = Info(
            model=model,
            backend=backend.name,
            device=device_label(backend.device, gpus, ranks),
            weights=weights_name(spec, backend.dtype) if isinstance(spec, ModelSpec) else backend.dtype,
            stored_weights=stored_format or backend.dtype,
            dtype=backend.dtype,
            real_weights=real_weights,
            context=backend.context,
            vocab=self._vocab,
            note=" ".join(filter(None, [note, *(source.notes if source else ()), defaults.note])) or None,
            weight_bytes_per_token=select.weight_bytes_per_token(backend, spec),
            peak_bandwidth=peak and gpus * peak,
            defaults=defaults.sampling,
            speculation=backend.ngram_table is not None,
            max_batch=backend.max_batch,
            drafter=getattr(backend, "drafter", None),
            one_pass=getattr(backend, "one_pass", False),
            gpus=gpus,
            ranks=ranks,
            kv=ours.kv_format if ours else None,
            model_context=spec.max_positions,
        )
        self._supports: Container[str] = getattr(backend, "supports", ())
        self._places = backend.max_batch + max_queue
        self._scheduler = Scheduler(max_queue, backend.max_batch)
        weakref.finalize(self, self._scheduler.close)  # Also runs when the interpreter exits.

    @classmethod
    def load(
        cls,
        model: str | Path | None = None,
        *,
        backend: str = "auto",
        weights: str | None = None,
        context: int | None = None,
        speculate: bool = True,
        max_batch: int | None = None,
        max_queue: int = 64,
        progress: Progress | None = None,
        chat_template: str | Path | None = None,
        revision: str | None = None,
        drafter: str | Path | None = None,
        gpus: int = 1,
        ranks: int | None = None,
        kv: str | None = None,
    ) -> Self:
        """`model` is a Hugging Face name, a folder or a GGUF file. `weights`, "fp8" or "int4", quantises it at load.

        `revision` is a branch, a tag or a commit of a Hugging Face model; the default is its main branch.
        `chat_template` is a Jinja file to use in place of the model's own templates.
        `drafter` is a folder, a Hugging Face name or "none"; the default is the one that `learn` stored, if any.
        `kv`, "fp8", halves the KV cache.
        `gpus` splits the model over 2, 4 or 8 cards. `ranks` splits it as many ways on fewer cards, for testing.
        All that is cheap to check comes before the weights' download.
        """
        if type(max_queue) is not int or max_queue < 0:
            raise RequestError(f"max_queue is {max_queue!r}; use a whole number of 0 or more", "max_queue")
        check_format(weights)
        select.check_kv(backend, kv)
        select.check_sharing(speculate, max_batch)
        backend = select.resolve(backend, placement := Placement(gpus, ranks))
        model = select.default_model() if model is None else model
        source = locate(model, progress, revision)
        config = Config.read(source.folder / "config.json")
        make = partial(cls, model=str(model), max_queue=max_queue, source=source, drafter_choice=drafter)
        try:
            spec = read_spec(config)
        except UnsupportedError as lack:
            fallback = Fallback(config, str(lack), backend, weights, drafter, placement.flag or (kv and "--kv"))
            context = select.choose_context(fallback.spec, context)
            check_foreign_memory(str(model), fallback.spec)
            text, defaults = _read_text(source, chat_template)
            built, why = fallback.build(source, context, progress)
            source.mark_whole()
            return make(built, text, fallback.spec, defaults=defaults, note=why)
        check_format(weights, spec.layer_format)
        _check_split(spec, weights, placement)
        spec = with_kv(spec, kv)
        select.check_context(spec, context)
        check_memory(str(model), as_likely_stored(spec), backend, weights, context, placement)
        if spec.lanes and drafter not in (None, NONE):
            raise RequestError("A model with lanes drafts from n-grams alone; leave the drafter out", "drafter")
        drafters = DrafterChoice(drafter, spec, speculate and backend not in BASELINES, progress)
        text, defaults = _read_text(source, chat_template)
        stored = open_checkpoint(source)
        source.mark_whole()
        calibrated = find_int4(source, stored) if weights == "int4" else None
        at_load = None if calibrated else weights
        check_memory(str(model), with_kv((calibrated or stored).spec, kv), backend, at_load, context, placement)
        tensors = calibrated or quantise(stored, weights)
        learned = drafters.load(source, stored, select.drafts_with_mtp(backend, tensors.spec))
        tensors = _with_cache_in(tensors, kv)
        if needs_own_class(backend, source, tensors.spec):
            built, note = build_baseline(config, source, select.choose_context(spec, context), progress)
        else:
            built, note = select.build(
                backend, tensors, context, progress, speculate, max_batch, drafter=learned, placement=placement
            )
        note = " ".join(filter(None, [note, drafters.note, calibrated.note if calibrated else None])) or None
        stored_format = weights_name(stored.spec, built.dtype)
        return make(
            built, text, tensors.spec, defaults=defaults, stored_format=stored_format, note=note, placement=placement
        )

    def stream(self, request: Request | str) -> Stream:
        """Queues the request at once. A request that is refused raises here, before any event."""
        return self._stream_samples(_as_request(request), 1)[0]

    def _stream_samples(self, request: Request, count: int) -> list[Stream]:
        self._scheduler.check_capacity()  # A full queue is reported before any time goes into tokenising.
        self._watcher(None)
        prepared = self._prepare(request, count)
        self._scheduler.submit(*(turn for turn, _ in prepared))
        self._watcher(request)
        return [stream for _, stream in prepared]

    def _stream_alone(self, requests: Sequence[Request], forget: bool) -> list[Stream]:
        party, prepared = object(), [self._prepare(request, 1)[0] for request in requests]
        for turn, _ in prepared:
            turn.party = party
        prepared[0][0].setup = partial(_ready_for_timing, self._backend, forget)
        self._scheduler.submit(*(turn for turn, _ in prepared))
        return [stream for _, stream in prepared]

    def _prepare(self, request: Request, count: int) -> list[tuple[Generation, Stream]]:
        """`count` samples with seeds that count up. The prompt is tokenised once."""
        self._check_supported(request)
        prompt, text = self.encode(request), self._text
        left = self.info.context - len(prompt)
        eos = frozenset() if request.ignore_eos else self._eos
        if text:
            eos |= text.end_tokens(request)
        elif request.stop:
            raise RequestError("This engine has no tokenizer, so it can't match stop strings", "stop")
        self._check_ids(list(request.logit_bias), "logit_bias", self._vocab)
        if request.prompt_logprobs is not None:  # A padding row has no probability.
            self._check_ids(prompt, "prompt", self._vocab)
        first = Job(
            prompt=prompt,
            max_tokens=min(request.max_tokens or left, left),
            sampling=self._defaults.sampling_for(request, self._vocab),
            vocab=self._vocab,
            eos=frozenset(token for token in eos if 0 <= token < self._vocab),
            logprobs=request.logprobs,
            prefix_cache=request.prefix_cache and request.prompt_logprobs is None,
            speculate=request.speculate and self.info.speculation,
            prediction=self._encode_prediction(request.prediction),
            logit_bias={token: float(bias) for token, bias in request.logit_bias.items() if bias},
            prompt_logprobs=request.prompt_logprobs,
        )
        grammar = None
        if text and first.eos and "grammar" in self._supports and text.needs_grammar(request):
            grammar = text.grammar(request, prompt, first.eos, self._vocab)
        elif request.constraints:
            raise RequestError("Constrained output needs an end token, and this model has none", request.constraints[0])
        notes = text.notes(request, guided=grammar is not None) if text else ()
        stop_tokens = text.stop_tokens(request) if text else {}
        new_answer = partial(text.answer, request, eos, text.admits(request)) if text else _without_text

        def sample(index: int) -> tuple[Generation, Stream]:
            sampling = replace(first.sampling, seed=(first.sampling.seed + index) % 2**64)
            job = replace(first, sampling=sampling, cancelled=Event(), grammar=grammar() if grammar else None)
            turn = Generation(self._backend, job, new_answer(), self._spec, self.info, notes, stop_tokens)
            # The callback refers to the engine, which therefore lives as long as its streams do.
            return turn, Stream(turn.deltas, len(prompt), lambda: self._scheduler.cancel(turn), prompt, notes)

        return list(map(sample, range(count)))

    def _check_supported(self, request: Request) -> None:
        needs = dict.fromkeys(request.constraints, "grammar")
        needs |= {name: name for name in ("logit_bias", "prompt_logprobs") if getattr(request, name) not in (None, {})}
        for name, needed in needs.items():
            asked = "strict tools" if name == "tools" else name
            if needed not in self._supports:
                raise RequestError(f"The {self.info.backend} backend can't honour {asked}; leave it out", name)
            if needed == "grammar" and not self._text:
                raise RequestError(f"This engine has no tokenizer, so it can't honour {asked}", name)

    def generate(self, request: Request | str) -> Result:
        with self.stream(request) as stream:
            return next(delta.result for delta in stream if delta.result)

    def encode(self, request: Request | str) -> list[int]:
        """The prompt's token ids, checked as `stream` checks them."""
        request, context = _as_request(request), self.info.context
        if request.is_token_ids:
            ids = cast(list[int], list(request.prompt))
        elif self._text:
            ids = self._text.encode(request, context)
        else:
            raise RequestError("This engine has no tokenizer; give the prompt as token ids", "prompt")
        if not ids:
            raise RequestError("The prompt is empty; give the model some text to continue", "prompt")
        if len(ids) >= context:
            raise too_long(context, len(ids))
        # Checking a long conversation takes milliseconds, and of most tokenizers' ids only the opening can be wrong.
        if self._text and not request.is_token_ids and self._text.tokenizer.size <= self._spec.vocab:
            self._check_ids(ids[: len(self._text.tokenizer.opening)], "prompt")
        else:
            self._check_ids(ids, "prompt")
        return ids

    def _encode_prediction(self, prediction: str | Sequence[int] | None) -> Sequence[int]:
        if prediction is None:
            return ()
        if not self.info.speculation:
            raise RequestError("This engine runs without speculation, so it can't use a prediction", "prediction")
        if not isinstance(prediction, str):
            ids = list(prediction)
        elif self._text:
            ids, _ = self._text.tokenizer.encode(self._text.tokenizer.as_text(prediction), self.info.context)
        else:
            raise RequestError("This engine has no tokenizer; give the prediction as token ids", "prediction")
        if len(ids) > self.info.context:
            raise RequestError(
                f"The prediction has more than {self.info.context} tokens, the most that an answer can; shorten it",
                "prediction",
            )
        self._check_ids(ids, "prediction")
        return ids

    def _check_ids(self, ids: Sequence[int], field: str, vocab: int | None = None) -> None:
        last = (vocab or self._spec.vocab) - 1
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token <= last:
                raise RequestError(f"The {field} holds token id {token}; this model's ids run from 0 to {last}", field)

    def token_bytes(self, token_id: int) -> bytes:
        """A token's UTF-8 bytes, which may be part of a character. Special tokens are spelled out."""
        return self._text.tokenizer.token_bytes(token_id) if self._text else b""

    @property
    def chat_template(self) -> str | None:
        return self._text.chat_template if self._text else None

    @property
    def waiting(self) -> int:
        """Requests in the queue, not counting those that are running."""
        return self._scheduler.waiting

    @property
    def failure(self) -> DeviceLostError | None:
        """Set once the GPU context is lost, after which every request fails."""
        return self._scheduler.failure

    def exclusive(self) -> AbstractContextManager[None]:
        """Waits for a turn in the queue, and keeps this engine off the device until the block ends."""
        return self._scheduler.hold()

    def close(self) -> None:
        """Cancels the running requests, and refuses the waiting and all later ones with `BusyError`."""
        self._scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def engine_from_weights(
    weights: Weights,
    *,
    name: str,
    backend: str = "auto",
    format: str | None = None,
    context: int | None = None,
    speculate: bool = True,
    max_batch: int | None = None,
    progress: Progress | None = None,
    gpus: int = 1,
    ranks: int | None = None,
    kv: str | None = None,
) -> Engine:
    """For benchmarks: an engine with no tokenizer and no end token."""
    check_format(format, weights.spec.layer_format)
    select.check_kv(backend, kv)
    backend = select.resolve(backend, placement := Placement(gpus, ranks))
    _check_split(weights.spec, format, placement)
    select.check_context(spec := with_kv(weights.spec, kv), context)
    check_memory(name, spec, backend, format, context, placement)
    real, weights = not isinstance(weights, RandomWeights), _with_cache_in(quantise(weights, format), kv)
    built, note = select.build(backend, weights, context, progress, speculate, max_batch, placement=placement)
    return Engine(built, None, weights.spec, model=name, real_weights=real, note=note, placement=placement)


def _with_cache_in(weights: Weights, kv: str | None) -> Weights:
    """Backends take the format from the spec. It comes after quantising, whose result must not depend on it."""
    if kv:
        weights = copy.copy(weights)
        vars(weights)["spec"] = with_kv(weights.spec, kv)
    return weights


def _check_split(spec: ModelSpec, format: str | None, placement: Placement) -> None:
    if placement != ONE_CARD:
        placement.rank_spec(quantised_spec(spec, format))


def _read_text(source: Source, chat_template: str | Path | None) -> tuple[Codec, Defaults]:
    source.fetch([*FILES, "generation_config.json"], "Downloading the tokenizer")
    return Codec(source.folder, None if chat_template is None else Path(chat_template)), Defaults.read(source.folder)


def _ready_for_timing(backend: Backend, forget: bool) -> None:
    wait_for_full_speed(backend)
    if forget and backend.ngram_table is not None:  # Speculation would be flattered by an answer that it has seen.
        backend.ngram_table.zero_()


def _without_text() -> AnswerText:
    return AnswerText(lambda token: b"", (), ())


def _as_request(request: Request | str) -> Request:
    return request if isinstance(request, Request) else Request(request)
