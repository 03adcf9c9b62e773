import pytest
import torch
from safetensors.torch import load_file, save_file

from monokernel import Engine, Request
from monokernel.backends.base import Job
from monokernel.backends.pytorch import packed
from monokernel.backends.pytorch.backend import EagerBackend
from monokernel.reference.model import Model
from monokernel.request import Sampling
from tests.support.checkpoints import load_weights, reference_logits, save_checkpoint

PROMPT = torch.randint(256, (600,), generator=torch.Generator().manual_seed(0)).tolist()  # Three chunks on a CPU.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("fp32"), "mistral", dtype=torch.float32, sliding_window=300)


def run(engine, prompt, **options):
    return engine.generate(Request(prompt, max_tokens=12, ignore_eos=True, logprobs=1, **options))


def chosen(result):
    return [each.chosen for each in result.logprobs]


def reference(folder, prompt, result):
    table = reference_logits(folder, [*prompt, *result.token_ids[:-1]])[len(prompt) - 1 :].log_softmax(-1)
    return [float(row[token]) for row, token in zip(table, result.token_ids, strict=True)]


def test_chunked_prefill_and_decoding_match_transformers(folder):
    result = run(Engine.load(folder, backend="pytorch"), PROMPT, temperature=1, seed=0)
    assert chosen(result) == pytest.approx(reference(folder, PROMPT, result), abs=1e-4)  # FP32 on both sides.


@pytest.mark.parametrize("kind", ["packed", "widened", "native"])
def test_bf16_on_a_cpu_matches_transformers_with_or_without_bf16_instructions(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: kind == "native")
    if kind != "packed":
        monkeypatch.setattr(packed, "suits", lambda *_: False)
    folder = save_checkpoint(tmp_path, "qwen2", use_sliding_window=True, sliding_window=300, max_window_layers=1)
    result = run(Engine.load(folder, backend="pytorch"), PROMPT, temperature=1, seed=0)
    assert chosen(result) == pytest.approx(reference(folder, PROMPT, result), abs=0.05)  # BF16 keeps 8 bits.


def test_a_warm_cache_gives_what_a_cold_one_does(folder):
    engine = Engine.load(folder, backend="pytorch")
    follow_up = [*PROMPT, *run(engine, PROMPT).token_ids, 5, 6, 7]
    branch = [*PROMPT[:400], 300, 301]
    prompts = [branch, follow_up, branch]
    warm = [run(engine, prompt, temperature=1, seed=1) for prompt in prompts]
    cold = [run(engine, prompt, temperature=1, seed=1, prefix_cache=False) for prompt in prompts]
    assert [result.cached_tokens for result in warm + cold] == [400, 611, 401, 0, 0, 0]
    for one, other in zip(warm, cold, strict=True):
        assert one.token_ids == other.token_ids
        assert chosen(one) == pytest.approx(chosen(other), abs=1e-4)  # Only the order of FP32 sums differs.


def test_a_cancel_stops_the_prefill_and_keeps_its_work(folder, monkeypatch):
    backend, forward = EagerBackend(load_weights(folder), 1024, torch.device("cpu")), Model.forward
    job = Job(PROMPT, 4, Sampling(), 320)
    monkeypatch.setattr(Model, "forward", lambda *args: job.cancelled.set() or forward(*args))
    assert [(each.ids, each.prefilled) for each in backend.decode(job)] == [((), 256)]
    assert list(backend.decode(Job(PROMPT, 4, Sampling(), 320)))[-1].cached == 256


def test_a_closed_job_stays_warm_and_an_end_token_ends_one(folder):
    backend = EagerBackend(load_weights(folder), 1024, torch.device("cpu"))
    batches = backend.decode(Job(PROMPT[:9], 50, Sampling(), 320))
    (first,) = next(batches).ids
    batches.close()
    (only,) = backend.decode(Job(PROMPT[:9], 50, Sampling(), 320, eos=frozenset([first])))
    assert (only.ids, only.cached) == ([first], 8)


def test_rows_that_the_tokenizer_lacks_are_never_sampled(tmp_path):
    engine = Engine.load(save_checkpoint(tmp_path, tokens=300), backend="pytorch")
    result = engine.generate(Request("Hi", temperature=100, top_k=0, seed=0, max_tokens=200, ignore_eos=True))
    assert 290 <= max(result.token_ids) < 300


def test_fp16_attention_scores_beyond_fp16_s_range_stay_finite(tmp_path):
    path = save_checkpoint(tmp_path, "qwen2", dtype=torch.float16) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name in ("q_proj", "k_proj"):
        tensors[f"model.layers.0.self_attn.{name}.bias"].fill_(300)
    save_file(tensors, path)
    result = run(Engine.load(tmp_path, backend="pytorch"), PROMPT[:20])
    assert chosen(result) == pytest.approx(reference(tmp_path, PROMPT[:20], result), abs=0.05)  # FP16's rounding.
