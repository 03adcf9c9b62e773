"""GGUF files: their values, their checks, and how they are found."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import astuple, is_dataclass, replace
from itertools import cycle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from monokernel import BackendError, Engine, ModelError, Request, RequestError
from monokernel.cli import main
from monokernel.learn.subject import open_subject
from monokernel.model.config import Config
from monokernel.model.families import read_spec
from monokernel.weights.formats import ggml
from monokernel.weights.formats.banded import bands_of, format_of
from monokernel.weights.gguf.choice import choose
from monokernel.weights.hub import locate
from monokernel.weights.quantised_checkpoint import open_checkpoint
from tests.kernel.emulator import EmulatorRuntime
from tests.kernel.rig import TOLERANCE, Rig, random_tokens
from tests.support.checkpoints import all_tensors, load_weights, save_checkpoint
from tests.support.families import CASES
from tests.weights.gguf_conversion import ARCHITECTURES
from tests.weights.gguf_writer import gguf, write_gguf
from tests.weights.test_hub import NAME, go_offline, hub  # noqa: F401

CPU = torch.device("cpu")
UP = "blk.1.ffn_up.weight"
STRETCHED = {"rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 128}
BOTH_SCALED = STRETCHED | {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0}
FAMILIES = {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama 3": (
        "llama",
        {"rope_parameters": STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
    "qwen3": ("qwen3", {"rope_parameters": STRETCHED | {"rope_type": "yarn"}}),
    "qwen3_moe": ("qwen3_moe", {}),
    "gpt_oss": ("gpt_oss", {"swiglu_limit": 7.0}),
}
# A file has no key for these settings, which take one value in all published models.
AS_PUBLISHED = {
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4, "use_sliding_window": False},
    "ministral3": {"rope_parameters": BOTH_SCALED | {"llama_4_scaling_beta": 0.3}},
    "gemma3": {"query_pre_attn_scalar": 32},
    "qwen3_5": {"attention_bias": False, "linear_value_head_dim": 16},
    "qwen3_5_moe": {"linear_value_head_dim": 16},
    "qwen3_next": {"mlp_only_layers": [], "norm_topk_prob": True, "linear_value_head_dim": 16},
    "deepseek_v3": {"q_lora_rank": 64, "qk_nope_head_dim": 32, "rope_parameters": BOTH_SCALED},
}
FAMILIES |= {
    case: (family, settings | AS_PUBLISHED.get(case, {}) | {"pad_token_id": None})
    for case, (family, settings) in CASES.items()
}


def opened(model):
    return open_checkpoint(locate(model))


def answer(model, **options):
    with Engine.load(model, backend="pytorch", context=128, **options) as engine:
        request = Request([{"role": "user", "content": "Hello"}], max_tokens=6, temperature=0)
        return engine.encode(request), engine.generate(request).token_ids


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """K types need rows of 256."""
    return save_checkpoint(tmp_path_factory.mktemp("wide"), "qwen2", hidden_size=256, intermediate_size=512)


@pytest.fixture
def file(tiny_model, tmp_path):
    return write_gguf(tiny_model, tmp_path / "tiny-Q8_0.gguf", "Q8_0")


@pytest.mark.parametrize("case", FAMILIES)
def test_a_file_gives_the_spec_and_the_weights_of_its_checkpoint(tmp_path, case):
    family, settings = FAMILIES[case]
    folder = save_checkpoint(tmp_path / "model", family, **settings)
    found, expected = opened(write_gguf(folder, tmp_path / "model.gguf")), load_weights(folder)
    assert numbers(replace(found.spec, names=expected.spec.names)) == pytest.approx(numbers(expected.spec))
    # A delta net's decay is stored as an exponential, which is not undone exactly.
    assert_close(all_tensors(found), all_tensors(expected), rtol=1e-6 * ("qwen3_" in case), atol=0)


def test_transformers_own_class_is_never_handed_one(tmp_path):
    family, settings = FAMILIES["gemma3"]
    path = write_gguf(save_checkpoint(tmp_path / "model", family, **settings), tmp_path / "model.gguf")
    with pytest.raises(BackendError, match="only from unquantised safetensors"):
        Engine.load(path, backend="transformers")


def numbers(part):
    """All of a spec's values, in one list."""
    if not is_dataclass(part) and not isinstance(part, tuple):
        return [part]
    return [number for each in (astuple(part) if is_dataclass(part) else part) for number in numbers(each)]


@pytest.mark.parametrize("case", ["qwen3_5", "glm4_moe_lite"])
def test_layers_that_predict_further_tokens_are_left_out(tmp_path, case):
    family, settings = FAMILIES[case]
    folder, prefix = save_checkpoint(tmp_path / "model", family, **settings), ARCHITECTURES[family]
    metadata = {f"{prefix}.block_count": 4, f"{prefix}.nextn_predict_layers": 1}
    further = {"blk.3.nextn.enorm.weight": np.ones(64, np.float32)}
    path = write_gguf(folder, tmp_path / "model.gguf", "F32", metadata=metadata, edit=lambda own: own.update(further))
    assert len(opened(path).spec.layers) == 3


@pytest.mark.parametrize("kind", [*ggml.TYPES, "Q2_K", "Q3_K", "IQ4_XS", "MXFP4", "F16"])
def test_each_type_keeps_its_values_exactly_among_others(wide, tmp_path, kind):
    path = write_gguf(wide, tmp_path / "mixed.gguf", lambda name: "Q4_0" if "attn" in name else kind)
    stored = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors}
    weights = opened(path)
    expected = np.concatenate([stored["blk.1.ffn_gate.weight"], stored[UP]])
    assert_close(weights.layer(1, CPU, torch.float32).gate_up, torch.tensor(expected), rtol=0, atol=0)
    assert_close(weights.head(CPU, torch.float32), torch.tensor(stored["output.weight"]), rtol=0, atol=0)
    assert weights.spec.head_format == ggml.TYPES.get(kind)


@pytest.mark.parametrize("case", ["llama 3", "gpt_oss", "qwen3_5", "qwen3_next", "deepseek_v3", "gemma4", "phi3"])
def test_codes_are_reordered_as_their_weights_are(tmp_path, case):
    """Matrices take types in turn, but for those that must share one. The twin holds their values in FP32."""
    family, settings = FAMILIES[case]
    settings = settings | ({"linear_value_head_dim": 128} if case == "qwen3_5" else {})
    folder, kinds = save_checkpoint(tmp_path / "model", family, **settings), {}

    def choose_kinds(tensors):
        turns = cycle(["Q8_0", "Q4_0", "F32", "Q5_1", "Q5_0"])
        for name, array in tensors.items():
            kind = kinds.get(name.replace("ffn_up", "ffn_gate"), kinds.get(name.replace("ffn_gate", "ffn_up")))
            kinds[name] = (
                "F32" if array.shape[-1] % 32 else "Q4_K" if array.shape[-1] % 256 == 0 else kind or next(turns)
            )

    path = write_gguf(folder, tmp_path / "mixed.gguf", kinds.get, edit=choose_kinds)
    stored = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors}
    twin = write_gguf(folder, tmp_path / "twin.gguf", "F32", edit=lambda tensors: tensors.update(stored))
    spec = (weights := opened(path)).spec
    assert_close(all_tensors(weights), all_tensors(opened(twin)), rtol=0, atol=0)
    assert (bool(spec.layer_format), spec.partly_widened) == (True, None)
    for index, layer in enumerate(spec.layers):
        for name, matrix in weights.quantised_layer(index, CPU, torch.bfloat16)[1].items():
            assert [(band.shape[0], format_of(band)) for band in bands_of(matrix)] == spec.bands(layer, name)
    if case == "qwen3_5":  # Its heads' columns move, by halves of a super-block.
        assert spec.formats_of(spec.layers[0], "out") == ("q4_k_short",)


def test_gpt_oss_keeps_its_experts_in_mxfp4(tmp_path):
    folder = save_checkpoint(tmp_path / "model", "gpt_oss")
    path = write_gguf(folder, tmp_path / "model.gguf", lambda name: "MXFP4" if "_exps" in name else "Q8_0")
    stored = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors}
    expert = opened(path).quantised_expert(1, 5, CPU, torch.bfloat16)["gate_up"]
    expected = np.concatenate([stored[f"blk.1.ffn_{half}_exps.weight"][5] for half in ("gate", "up")])
    assert_close(expert.dequantise().float(), torch.tensor(expected), rtol=0, atol=0)
    with Engine.load(path, backend="pytorch", context=64) as engine:
        assert engine.info.weights == "MXFP4"


def test_a_file_alone_answers_as_its_checkpoint(tiny_model, tmp_path):
    path = write_gguf(tiny_model, tmp_path / "tiny.gguf")
    assert answer(path) == answer(tiny_model)
    assert answer(path.rename(tmp_path / "sha256-0123")) == answer(tiny_model)


def test_the_kernels_source_runs_a_quantised_file(tmp_path):
    """Its head is its embedding, and its hidden size is padded."""
    sizes = {"hidden_size": 96, "head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    folder = save_checkpoint(tmp_path / "base", **sizes, tie_word_embeddings=True)
    path = write_gguf(folder, tmp_path / "model.gguf", lambda name: "Q8_0" if "attn_v" in name else "Q5_0")
    rig = Rig(opened(path), EmulatorRuntime(sms=3))
    assert (rig.spec.tied, rig.spec.head_format) == (True, "q5_0")
    assert rig.worst_error(random_tokens(rig.spec, 6), prefilled=4) < TOLERANCE["bfloat16"]


def estimate(model, capsys):
    assert main(["estimate", "--model", str(model), "--gpu", "h100", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_mix_is_named_and_counted_at_its_files_size(wide, tmp_path, capsys):
    def kind(name):
        return "Q6_K" if re.match(r"output|blk\.1\.(attn_v|ffn_down)", name) else "Q4_K"

    path = write_gguf(wide, tmp_path / "model.gguf", kind, metadata={"general.file_type": 15})
    read = [each for each in gguf.GGUFReader(path).tensors if len(each.shape) > 1 and "embd" not in each.name]
    assert estimate(path, capsys)["weight_bytes_per_token"] == sum(each.n_bytes for each in read)
    with Engine.load(path, context=64) as engine:
        assert engine.info.weights == engine.info.stored_weights == "Q4_K_M"
        assert "idened" not in engine.info.note
    with pytest.raises(RequestError, match="already q4_k"):
        Engine.load(path, weights="int4")


def test_widening_is_named_and_counted(wide, tmp_path, capsys):
    few = write_gguf(wide, tmp_path / "few.gguf", lambda name: {UP: "Q5_K", "output.weight": "Q3_K"}.get(name, "Q4_K"))
    with Engine.load(few, context=64) as engine:
        assert "3 of the matrices (1 in Q4_K, 1 in Q5_K, 1 in Q3_K), with 344,064 weights" in engine.info.note
    most = write_gguf(
        wide,
        tmp_path / "most.gguf",
        lambda name: "Q2_K" if "ffn" in name else "Q4_0",
        metadata={"general.file_type": 10},
    )
    with Engine.load(most, context=64) as engine:
        assert engine.info.weights == engine.info.stored_weights == "bfloat16 from Q2_K"
        assert "Q2_K weights as they are stored" in engine.info.note
    with Engine.load(most, context=64, weights="int4") as engine:
        assert engine.info.weights == "int4 from Q2_K"
        assert "both errors" in engine.info.note
    found = estimate(most, capsys)
    assert found["needed_bytes"] == estimate(wide, capsys)["needed_bytes"]
    assert "Q2_K weights as they are stored" in str(found["notes"])


@pytest.mark.parametrize("layers", [None, [{}], [{"qkv": ["q9_k"]}] * 2, [{"qkv": ["q4_0", None]}] * 2, [[], []]])
def test_formats_that_no_file_gave_are_refused(tiny_model, layers):
    forged = {"gguf_type": "Q4_0", "gguf_formats": {"layers": layers}}
    with pytest.raises(ModelError, match=r"gguf_formats .* made from a GGUF file's header"):
        read_spec(Config({**Config.read(tiny_model / "config.json").values, **forged}))


def test_a_drafter_is_learnt_for_the_file_that_is_served(tiny_model, tmp_path, file):
    other = write_gguf(tiny_model, tmp_path / "other.gguf", "Q4_0")
    identities = [open_subject(model).origin.identity for model in (file, locate(f"{tmp_path}:Q8_0").path, other)]
    assert identities[0] == identities[1] != identities[2]


def test_other_models_need_no_gguf_package(tiny_model, file):
    script = (
        "import sys; sys.modules['gguf'] = None; import monokernel.runtime.engine as e;"
        f"e.open_checkpoint(e.locate({str(tiny_model)!r})); print('opened'); e.locate({str(file)!r})"
    )
    path = f"import sys; sys.path[:] = {sys.path!r}; "
    run = subprocess.run([sys.executable, "-c", path + script], capture_output=True, text=True, timeout=120)
    assert run.stdout == "opened\n"
    assert "run `pip install gguf`" in run.stderr


def test_a_split_model_is_found_by_any_part_or_by_its_folder(tiny_model, tmp_path):
    expected = answer(tiny_model)
    write_gguf(tiny_model, tmp_path / "tiny-BF16.gguf", split=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert [answer(model) for model in (first, third, tmp_path, f"{tmp_path}:bf16")] == [expected] * 4
    shutil.copy(second, third)
    with pytest.raises(ModelError, match=f"{third.name} says that it is number 1"):
        locate(first)
    third.unlink()
    with pytest.raises(ModelError, match=f"{third.name} is missing; download all 3 parts"):
        locate(first)
    with pytest.raises(ModelError, match=r"alone\.gguf says that it is number 0 \(from 0\) of 3 parts"):
        locate(first.rename(tmp_path / "alone.gguf"))


LISTING = [
    *("m-Q4_K_M.gguf", "m-Q4_K_M-00001-of-00002.gguf", "m-UD-Q4_K_XL.gguf", "m.F16.gguf"),
    *("mmproj-F16.gguf", "BF16/m-BF16-00001-of-00002.gguf", "m-Q2_K.gguf", "m-UD-Q2_K.gguf", "README.md"),
]


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [("q4_k_m", 0), ("Q4_K_XL", 2), ("UD-Q4_K_XL", 2), ("F16", 3), ("BF16", 5), ("m-Q2_K.gguf", 6), ("UD-Q2_K", 7)],
)
def test_a_tag_picks_its_file(tag, chosen):
    assert choose(LISTING, tag, "repo") == LISTING[chosen]


@pytest.mark.parametrize(("tag", "named"), [("Q4_K", "no GGUF file for Q4_K"), ("Q2_K", "several"), (None, "several")])
def test_a_tag_that_picks_no_one_file_gets_the_choices(tag, named):
    with pytest.raises(ModelError, match=f"repo has {named}.*m-Q2_K.gguf"):
        choose(LISTING, tag, "repo")


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_the_hub_sends_only_the_chosen_files_and_only_once_they_are_needed(hub, go_offline, tiny_model, lists_sizes):  # noqa: F811
    hub.lists_sizes, served = lists_sizes, hub.models[NAME]
    (served / "BF16").mkdir()
    long = {"general.description": "x" * 1_500_000}  # The header outgrows the first look at it.
    write_gguf(tiny_model, served / "BF16" / "tiny-BF16.gguf", split=12, metadata=long)
    write_gguf(tiny_model, served / "tiny-Q8_0.gguf", "Q8_0")
    assert main(["estimate", "--model", f"{NAME}:BF16", "--gpu", "h100"]) == 0
    assert hub.downloads == []
    assert answer(f"{NAME}:BF16") == answer(tiny_model)
    assert hub.downloads == [f"BF16/tiny-BF16-0000{part}-of-00002.gguf" for part in (1, 2)]
    cached = locate(f"{NAME}:BF16").path
    cached.write_bytes(cached.read_bytes()[:-100])
    assert answer(f"{NAME}:BF16") == answer(tiny_model)
    go_offline()
    assert answer(f"{NAME}:BF16") == answer(tiny_model)
    with pytest.raises(ModelError, match=f"The cache of {NAME} has no GGUF file for Q8_0"):
        locate(f"{NAME}:Q8_0")


def test_a_file_that_the_hub_has_cut_off_or_forbids_is_named(hub, file):  # noqa: F811
    (hub.models[NAME] / file.name).write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ModelError, match=f"{file.name} is cut off"):
        Engine.load(f"{NAME}:Q8_0")
    shutil.copy(file, hub.models[NAME] / "tiny-Q4_0.gguf")
    hub.forbidden = {"tiny-Q4_0.gguf"}
    with pytest.raises(ModelError, match=rf"tiny-Q4_0\.gguf of {NAME} failed"):
        locate(f"{NAME}:Q4_0")


def test_a_file_that_is_cut_off_anywhere_is_named(file):
    whole = file.read_bytes()
    for size in (0, 3, 20, 100, 1000, 5000, 7000, len(whole) // 2, len(whole) - 32):
        file.write_bytes(whole[:size])
        with pytest.raises(ModelError, match=f"{file.name} is cut off"):
            locate(file)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"<!doctype html>" + data, "not GGUF"),
        (lambda data: data[:4] + b"\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: data[:4] + b"\1" + data[5:], "version 1"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "damaged"),
        (lambda data: retyped(data, gguf.GGMLQuantizationType.Q4_0), "does not begin where"),
        (lambda data: retyped(data, gguf.GGMLQuantizationType.Q4_K), "which Q4_K can't hold"),
        (lambda data: retyped(data, 140), f"{UP} has ggml type 140"),
    ],
)
def test_a_damaged_file_is_named(file, edit, named):
    file.write_bytes(edit(file.read_bytes()))
    with pytest.raises(ModelError, match=f"{file.name}.*{named}"):
        locate(file)


def retyped(data, kind):
    at = data.index(UP.encode()) + len(UP) + 4 + 2 * 8
    return data[:at] + bytes([kind]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"metadata": {"llama.block_count": 3}}, r"lacks blk\.2\."),
        ({"metadata": {"llama.block_count": 1}}, r"holds blk\.1\."),
        ({"metadata": {"llama.block_count": None}}, r"llama\.block_count is missing"),
        ({"metadata": {"llama.feed_forward_length": 128}}, r"ffn_gate\.weight has the shape \[160, 64\]"),
        ({"metadata": {"llama.attention.head_count_kv": [2, 4]}}, "head_count_kv"),
        ({"metadata": {"llama.expert_count": 8}}, "Mixtral"),
        ({"metadata": {"llama.rope.dimension_count": 8}}, "partial_rotary_factor"),
        ({"metadata": {"llama.rope.scaling.attn_factor": 1.2}}, "attn_factor"),
        ({"metadata": {"general.architecture": "mamba"}}, "mamba.*safetensors release"),
        ({"metadata": {"general.type": "adapter"}}, "an adapter"),
        ({"metadata": {"tokenizer.ggml.model": "t5"}}, "t5"),
        ({"metadata": {"tokenizer.ggml.token_type": [1, 1]}}, "token_type"),
        ({"metadata": {"tokenizer.ggml.merges": ["no such"]}}, "the merge 'no such'"),
        ({"metadata": {"tokenizer.ggml.eos_token_id": 320}}, "eos_token_id"),
        ({"metadata": {"tokenizer.chat_template": "{% if"}}, "not valid Jinja"),
        ({"metadata": {"general.sampling.top_p": 7.0}}, "top_p"),
        ({"pre": "chameleon"}, "chameleon"),
        ({"edit": lambda tensors: tensors.pop(UP)}, f"lacks {UP}"),
        ({"edit": lambda tensors: tensors[UP].fill(np.inf), "kind": "Q8_0"}, f"{UP} has a scale that is not"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_what_is_inconsistent_or_not_read_is_named(tiny_model, tmp_path, options, named):
    with pytest.raises(ModelError, match=rf"odd\.gguf.*{named}"):
        Engine.load(write_gguf(tiny_model, tmp_path / "odd.gguf", **options), backend="pytorch")


def test_a_wrong_path_is_explained(file):
    with pytest.raises(ModelError, match=r"There is no file models/typo\.gguf"):
        locate("models/typo.gguf")
    with pytest.raises(RequestError, match="is a file, and only a Hugging Face name has revisions"):
        locate(file, revision="main")
