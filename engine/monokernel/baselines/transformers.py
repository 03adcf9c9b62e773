"""transformers' own `generate`, on the same weights and with the same sampler as every other backend."""

from collections.abc import Generator
from importlib.util import find_spec
from queue import SimpleQueue
from threading import Event, Thread
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from ..backend import Job, Progress, Tokens
from ..eager.backend import device_name, working_dtype
from ..eager.sampling import Sampler, logprobs
from ..errors import BackendError
from ..request import Logprobs
from ..spec import ModelSpec
from ..weights import Layer, Weights


class TransformersBackend:
    name = "transformers"
    max_batch = 1
    successors = None
    routed = None

    def __init__(self, weights: Weights, context: int, device: torch.device, progress: Progress | None = None) -> None:
        if find_spec("transformers") is None:
            raise BackendError("transformers is not installed; run `pip install transformers`")
        self.context = context
        self.device = device_name(device)
        self.dtype = working_dtype(weights.spec.dtype, device)
        self._device = device
        self._model = _build(weights, device, getattr(torch, self.dtype), progress)

    def decode(self, job: Job) -> Generator[Tokens, None, None]:
        run = _Run(job, self._device)
        thread = Thread(target=run.generate, args=(self._model,), name="monokernel-transformers", daemon=True)
        thread.start()
        try:
            while (event := run.events.get()) is not None:
                if isinstance(event, Exception):
                    raise event
                yield event
        finally:
            run.closed.set()
            thread.join()


class _Run:
    """One call of `generate`, for which this is the logits processor, the stopping criterion and the streamer."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self.events: SimpleQueue[Tokens | Exception | None] = SimpleQueue()
        self.closed = Event()
        self._job, self._device = job, device
        self._sampler = Sampler(job, device)
        self._token: int | None = None
        self._logprobs: list[Logprobs] = []

    def generate(self, model: Any) -> None:
        try:
            prompt = torch.tensor([self._job.prompt], device=self._device)
            model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=self._job.max_tokens,
                do_sample=False,
                logits_processor=[self._choose],
                stopping_criteria=[self._should_stop],
                streamer=self,
            )
        except Exception as error:
            self.events.put(error)

    def put(self, ids: Tensor) -> None:
        if self._token is not None:  # The first call hands over the prompt.
            self.events.put(Tokens(ids.tolist(), [perf_counter()], logprobs=self._logprobs))

    def end(self) -> None:
        self.events.put(None)

    def _choose(self, ids: Tensor, scores: Tensor) -> Tensor:
        """Makes the sampler's choice the greedy one."""
        self._token = self._sampler.choose(scores[0])
        if self._job.logprobs is not None:
            self._logprobs = logprobs(scores[:, : self._job.vocab], [self._token], self._job.logprobs)
        scores[0, self._token] = torch.inf
        return scores

    def _should_stop(self, ids: Tensor, scores: Tensor, **_: object) -> bool:
        return self._token in self._job.eos or self._job.cancelled.is_set() or self.closed.is_set()


def _build(weights: Weights, device: torch.device, dtype: torch.dtype, progress: Progress | None) -> Any:
    spec = weights.spec
    with torch.device("meta"):
        model = _empty_model(spec)
    body = model.model
    _fill(body.embed_tokens, weights.embedding(device, dtype))
    _fill(model.lm_head, body.embed_tokens.weight if spec.tied else weights.head(device, dtype))
    _fill(body.norm, weights.final_norm(device, dtype))
    body.rotary_emb.inv_freq = body.rotary_emb.original_inv_freq = torch.tensor(spec.rope.frequencies, device=device)
    body.rotary_emb.attention_scaling = spec.rope.scale
    for index, block in enumerate(body.layers):
        _fill_block(block, weights.layer(index, device, dtype), spec)
        if progress:
            progress("Loading weights", index + 1, spec.layers)
    return model.eval()


def _empty_model(spec: ModelSpec) -> Any:
    """transformers repeats one decoder for each family. These two copies, given the right biases, cover any spec."""
    import transformers

    kind: Any = transformers.Qwen3ForCausalLM if spec.qk_norm else transformers.Qwen2ForCausalLM
    return kind(
        kind.config_class(
            hidden_size=spec.hidden,
            intermediate_size=spec.intermediate,
            num_hidden_layers=spec.layers,
            num_attention_heads=spec.heads,
            num_key_value_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            vocab_size=spec.vocab,
            max_position_embeddings=spec.max_positions,
            rms_norm_eps=spec.rms_eps,
            use_sliding_window=any(spec.windows),
            sliding_window=max(spec.windows) or None,
            layer_types=["sliding_attention" if window else "full_attention" for window in spec.windows],
        )
    )


def _fill_block(block: Any, layer: Layer, spec: ModelSpec) -> None:
    attention, mlp, kv_dim = block.self_attn, block.mlp, spec.kv_heads * spec.head_dim
    qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    _fill_parts(qkv, [spec.q_dim, kv_dim, kv_dim], layer.qkv, layer.qkv_bias)
    _fill_parts([mlp.gate_proj, mlp.up_proj], [spec.intermediate] * 2, layer.gate_up, layer.gate_up_bias)
    _fill(attention.o_proj, layer.out, layer.out_bias)
    _fill(mlp.down_proj, layer.down, layer.down_bias)
    _fill(block.input_layernorm, layer.attention_norm)
    _fill(block.post_attention_layernorm, layer.mlp_norm)
    if layer.q_norm is not None and layer.k_norm is not None:
        _fill(attention.q_norm, layer.q_norm)
        _fill(attention.k_norm, layer.k_norm)


def _fill_parts(modules: list[nn.Module], rows: list[int], weight: Tensor, bias: Tensor | None) -> None:
    biases = [None] * len(rows) if bias is None else torch.split(bias, rows)
    for part in zip(modules, torch.split(weight, rows), biases, strict=True):
        _fill(*part)


def _fill(module: nn.Module, weight: Tensor, bias: Tensor | None = None) -> None:
    module.register_parameter("weight", nn.Parameter(weight, requires_grad=False))
    module.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))
