"""Models that only transformers implements, against its own `generate`."""

import json
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from monokernel import BackendError, Engine, ModelError, Request, RequestError
from monokernel.cli import main
from monokernel.runtime import preflight
from monokernel.runtime.internals import loaded_model
from monokernel.server.state import EngineState
from tests.server.live import running
from tests.support.checkpoints import TINY, edit_json
from tests.support.families import save_case
from tests.support.tokenizer import save_tokenizer, toy_tokenizer

SMALL = {key: TINY[key] for key in ("hidden_size", "num_hidden_layers", "vocab_size", "bos_token_id", "eos_token_id")}
MODELS = {
    "mixtral": TINY | {"num_local_experts": 4, "sliding_window": 12},
    "gpt2": SMALL | {"num_attention_heads": 4, "n_positions": 900},
    "olmo2": TINY,
    "granite": TINY | {"residual_multiplier": 0.3, "logits_scaling": 4.0},
    "mamba": SMALL | {"initializer_range": 1.0},
    "bamba": TINY | {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "llama": TINY | {"hidden_act": "relu2"},
}
PROMPT = [7 * index % 256 for index in range(1, 21)]


def save(folder, family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{"initializer_range": 0.2} | MODELS[family])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    save_tokenizer(folder, toy_tokenizer(TINY["vocab_size"]))
    return model


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    save(folder := tmp_path_factory.mktemp("mixtral"), "mixtral")
    return folder


@pytest.fixture
def copy(mixtral, tmp_path):
    return shutil.copytree(mixtral, tmp_path / "copy")


@pytest.mark.parametrize("family", MODELS)
def test_the_text_is_transformers_own_and_the_note_says_why(family, tmp_path):
    model = save(tmp_path, family)
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=16, do_sample=False, eos_token_id=None)
    expected = expected[0, len(PROMPT) :].tolist()
    assert len(set(expected)) > 3
    with Engine.load(tmp_path) as engine:
        for _ in range(2):  # A recurrent state must not outlive its request.
            result = engine.generate(Request(PROMPT, max_tokens=16, ignore_eos=True))
            assert list(result.token_ids) == expected
        assert (result.backend, engine.info.speculation) == ("transformers", False)
        assert engine.info.context == {"gpt2": 900, "mamba": 32_768}.get(family, 1024)
        assert ("relu2" if family == "llama" else family) in engine.info.note
        assert "slow" in engine.info.note
        assert not any(words in engine.info.note for words in ("no use for", str(tmp_path)))


@pytest.mark.parametrize(
    ("case", "wrapper"), [("qwen3_5", "qwen3_5"), ("gemma3", "gemma3"), ("ministral3", "mistral3")]
)
def test_as_a_baseline_it_runs_our_newer_families_in_their_wrappers(case, wrapper, tmp_path):
    save_case(tmp_path, case, wrapper=wrapper, dtype=torch.float32)
    request = Request(PROMPT, max_tokens=12, ignore_eos=True)
    with Engine.load(tmp_path, backend="transformers") as theirs, Engine.load(tmp_path, backend="pytorch") as ours:
        assert theirs.generate(request).token_ids == ours.generate(request).token_ids
        assert (theirs.info.backend, loaded_model(theirs).spec) == ("transformers", loaded_model(ours).spec)
        assert "kernel lacks" not in (theirs.info.note or "")


def test_bench_keeps_its_figures_though_no_baseline_runs_the_model(mixtral, capsys, monkeypatch):
    monkeypatch.setattr("monokernel.bench.compare.streaming_rate", lambda: 1e9)
    assert main(["bench", "--model", str(mixtral), "--tokens", "4", "--runs", "1", "--compare", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["backend"], list(report["unavailable"])) == ("transformers", ["compiled"])


def test_a_token_reads_only_its_active_experts(mixtral):
    stored = load_file(mixtral / "model.safetensors")
    share = {name: 0 if "embed" in name else 0.5 if ".experts." in name else 1 for name in stored}
    with Engine.load(mixtral, backend="transformers") as engine:
        assert engine.info.weight_bytes_per_token == sum(each.nbytes * share[name] for name, each in stored.items())
        assert loaded_model(engine).spec is None


def test_grammars_and_biases_hold(mixtral):
    schema = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    tool = {"name": "switch", "parameters": schema | {"additionalProperties": False}, "strict": True}
    options = {"template_options": {"enable_thinking": False}, "max_tokens": 300}
    with Engine.load(mixtral) as engine:
        (call,) = engine.generate(Request("Hi", tools=[tool], tool_choice={"name": "switch"}, **options)).tool_calls
        assert (call.name, type(json.loads(call.arguments)["on"])) == ("switch", bool)
        answer = engine.generate(Request("Hi", regex="(left|right) side", **options))
        assert (answer.content.partition(" ")[2], answer.finish_reason) == ("side", "stop")
        assert engine.generate(Request("Hi", logit_bias={ord("x"): 100}, max_tokens=3)).text == "xxx"


def test_the_commands_and_the_server_run_it(mixtral, capsys):
    assert main(["generate", "--model", str(mixtral), "--max-tokens", "4", "Hi"]) == 0
    assert "Running on transformers" in capsys.readouterr().err
    assert main(["bench", "--model", str(mixtral), "--context", "8", "--tokens", "4", "--runs", "1", "--json"]) == 0
    assert '"backend": "transformers"' in capsys.readouterr().out
    state = EngineState()
    state.engine = Engine.load(mixtral)
    with running(state) as client:
        chat = {"model": "monokernel", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
        assert client.post("/v1/chat/completions", json=chat).json()["usage"]["completion_tokens"] == 4


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backend": "pytorch"}, ModelError, "leave out --backend pytorch"),
        ({"weights": "fp8"}, RequestError, "leave out --weights"),
        ({"drafter": "some/drafter"}, RequestError, "leave the drafter out"),
        ({"context": 5000}, RequestError, "2 to 1024 tokens"),
    ],
)
def test_an_option_that_it_cannot_honour_is_refused_before_the_weights(copy, options, error, message):
    (copy / "model.safetensors").unlink()
    with pytest.raises(error, match=message):
        Engine.load(copy, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5"}, "not a causal language model"),
        ({"model_type": "bert"}, "not a causal language model"),
        ({"quantization_config": {"quant_method": "fp8"}}, "BF16 or FP16 release"),
        ({"hidden_size": "wide"}, "can't build it.*hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_hidden_layers": 3}, r"lack model\.layers\.2"),
        ({"intermediate_size": 96}, r"lack model\.layers\.0\.mlp"),
    ],
)
def test_what_transformers_cannot_run_or_would_make_up_is_refused(copy, changes, message):
    edit_json(copy / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        Engine.load(copy)


def test_unused_tensors_are_named(copy):
    save_file(load_file(copy / "model.safetensors") | {"model.extra": torch.ones(2)}, copy / "spare.safetensors")
    (copy / "spare.safetensors").replace(copy / "model.safetensors")
    with Engine.load(copy) as engine:
        assert "such as model.extra" in engine.info.note


def test_a_model_too_large_is_refused_before_the_weights(copy, monkeypatch):
    (copy / "model.safetensors").unlink()
    monkeypatch.setattr(preflight, "host_bytes", lambda swap: 1000)
    monkeypatch.setattr(preflight, "_free_gpu_bytes", lambda: 1000)
    with pytest.raises(BackendError, match=r"needs .* memory"):
        Engine.load(copy)


def test_a_repositorys_code_is_never_run(copy):
    (copy / "own.py").write_text(f"open({str(copy / 'ran')!r}, 'w')")
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    edit_json(copy / "config.json", **code, attn_implementation="own", _attn_implementation_internal="own")
    with Engine.load(copy) as engine:
        assert engine.generate(Request(PROMPT, max_tokens=1)).token_ids
    edit_json(copy / "config.json", model_type="own")
    with pytest.raises(ModelError, match="does not know it either, and a repository's own code is never run"):
        Engine.load(copy)
    assert not (copy / "ran").exists()


def test_without_transformers_the_error_gives_the_command(mixtral, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModelError, match=r"mixtral.*`pip install transformers`"):
        Engine.load(mixtral)
