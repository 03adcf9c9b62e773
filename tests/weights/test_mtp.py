"""A model's own multi-token prediction layer as its drafter."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from monokernel import Engine, Request
from monokernel.backends.pytorch import packed
from monokernel.learn.idle import IdleLearner
from monokernel.learn.lesson import Lesson
from monokernel.reference import drafter as reference
from monokernel.reference.model import Model, cache_shape
from monokernel.weights.hub import Source
from monokernel.weights.mtp import read_mtp
from tests.support.checkpoints import load_weights
from tests.support.families import save_case
from tests.support.scripted import ScriptedBackend
from tests.support.specs import make_spec
from tests.weights.writers import WRITERS, publish

CPU = torch.device("cpu")
IDS = torch.randint(320, (40,), generator=torch.Generator().manual_seed(0))
# The layer's prefix; then fc, and the norms of the embedding, the state and the output.
QWEN = ("mtp.layers.0.", "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")
GLM = ("model.layers.3.", *(f"model.layers.3.{name}" for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")))


def save_with_mtp(folder, case, names, change=lambda tensors: None):
    """Its decoder layer is a copy of layer 1, which transformers then has too."""
    (layer, fc, *norms), file = names, save_case(folder, case) / "model.safetensors"
    tensors = {name: part.bfloat16() for name, part in load_file(file).items()}  # Routers too, as they are published.
    generator = torch.Generator().manual_seed(1)
    copied = {name: part for name, part in tensors.items() if name.startswith("model.layers.1.")}
    tensors |= {name.replace("model.layers.1.", layer): part.clone() for name, part in copied.items()}
    tensors[f"{fc}.weight"] = (torch.randn(64, 128, generator=generator) / 11).bfloat16()
    tensors |= {f"{norm}.weight": (0.5 + torch.rand(64, generator=generator)).bfloat16() for norm in norms}
    if names is GLM:
        tensors[f"{layer}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[f"{layer}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    change(tensors)
    save_file(tensors, file, metadata={"format": "pt"})
    return folder


def drafted_logits(folder):
    weights = load_weights(folder)
    model, taps = Model(weights, CPU, torch.float32, 64), {2: None}
    model.forward(IDS[:-1], torch.zeros(cache_shape(model.spec, 64)), 0, taps=taps)
    drafter = reference.Drafter(read_mtp(Source(folder), weights), model.embedding, 64)
    cache = torch.zeros(reference.cache_shape(drafter.spec, 64))
    return drafter.logits(drafter.forward(drafter.fuse(taps[2][:, None]), IDS[1:], cache, 0))


@pytest.mark.parametrize(("case", "names"), [("qwen3_5", QWEN), ("qwen3_5_moe", QWEN), ("glm4_moe_lite", GLM)])
@torch.inference_mode()
def test_it_drafts_as_transformers_own_modules_would(tmp_path, case, names):
    stored = load_file(save_with_mtp(tmp_path, case, names) / "model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    body, (fc, *weights) = model.model, (stored[f"{name}.weight"].float() for name in names[1:])

    def norm(which, x):
        return torch.func.functional_call(body.norm, {"weight": weights[which]}, x)

    states = body(IDS[None, :-1]).last_hidden_state
    x = torch.cat([norm(0, body.embed_tokens(IDS[None, 1:])), norm(1, states)], -1) @ fc.T
    positions = torch.arange(1, len(IDS)).expand(*[3] * (names is QWEN), 1, -1)
    output = body.layers[1](x, position_embeddings=body.rotary_emb(x, positions), attention_mask=None)
    torch.testing.assert_close(drafted_logits(tmp_path), model.lm_head(norm(2, output))[0], atol=2e-4, rtol=0)


def test_a_quantised_one_drafts_as_its_plain_twin(tmp_path):
    base = save_with_mtp(tmp_path / "base", "qwen3_5_moe", QWEN)
    found, expected = map(drafted_logits, publish(base, tmp_path, WRITERS["fp8 blocks"]))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.fixture
def one_pass_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    if not packed.suits(make_spec(), CPU):
        pytest.skip("needs FBGEMM")


def test_the_cpu_takes_it_unasked_and_its_text_is_the_same(tmp_path, monkeypatch, one_pass_cpu):
    monkeypatch.setattr("monokernel.backends.pytorch.drafting._WORTHWHILE", 0)
    folder, request = save_with_mtp(tmp_path, "qwen3_5", QWEN), Request(IDS.tolist(), max_tokens=12, ignore_eos=True)
    rows, step = [], packed.PackedModel.step
    monkeypatch.setattr(packed.PackedModel, "step", lambda self, *args: rows.append(len(args[0])) or step(self, *args))
    with Engine.load(folder) as engine, Engine.load(folder, speculate=False) as plain:
        assert (engine.info.drafter, plain.info.drafter) == ("the model's MTP layer", None)
        assert engine.generate(request).token_ids == plain.generate(request).token_ids
        said = []
        IdleLearner(engine, Lesson("tiny", 1), said.append).close()
    assert rows[0] > 1
    assert said == ["Not learning: the model's MTP layer is its drafter."]


def test_a_model_whose_layer_is_incomplete_runs_without_it_and_says_so(tmp_path, one_pass_cpu):
    folder = save_with_mtp(tmp_path, "qwen3_5", QWEN, lambda tensors: tensors.pop("mtp.norm.weight"))
    with Engine.load(folder, backend="pytorch") as engine:
        assert engine.info.drafter is None
        assert "MTP layer can't be used" in engine.info.note
        assert "mtp.norm.weight" in engine.info.note


@pytest.mark.parametrize(("case", "names", "backend"), [("glm4_moe_lite", GLM, "pytorch")])
def test_a_backend_that_cannot_draft_with_it_does_not_read_it(tmp_path, monkeypatch, case, names, backend):
    monkeypatch.setattr("monokernel.weights.drafter_store.read_mtp", lambda *_: pytest.fail("it was read"))
    monkeypatch.setattr("monokernel.backends.select.check_available", lambda name: None)
    monkeypatch.setattr("monokernel.backends.select.build", lambda *_, **__: (ScriptedBackend(), None))
    with Engine.load(save_with_mtp(tmp_path, case, names), backend=backend) as engine:
        assert "MTP layer is not loaded" in engine.info.note
