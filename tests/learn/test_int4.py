"""`monokernel quantise`: error feedback, the matrices that get a fifth bit, and the weights that it keeps."""

import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from monokernel import Engine, ModelError, Request
from monokernel.cli import main
from monokernel.learn import int4 as run
from monokernel.model.precision import format_name, quantised_spec
from monokernel.model.presets import SHAPES
from monokernel.quantise import k_quants, on_text, q5_0
from monokernel.quantise.at_load import quantise
from monokernel.quantise.gptq import Gptq
from monokernel.quantise.least_squares import LeastSquares
from monokernel.quantise.mix import choose_mix
from monokernel.quantise.on_text import quantise_on_text
from monokernel.quantise.sensitivity import estimate_divergences
from monokernel.reference.model import Model, cache_shape, rms_norm
from monokernel.weights.base import MATRICES
from monokernel.weights.formats import fp8, int4
from monokernel.weights.hub import Source
from monokernel.weights.int4_store import StoredInt4, find_int4, mixed_spec
from tests.kernel.rig import Edited
from tests.support.checkpoints import load_weights, save_checkpoint
from tests.support.families import save_case
from tests.support.specs import make_spec

CPU = torch.device("cpu")
WHOLE_BLOCKS = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("MONOKERNEL_INT4", str(tmp_path / "store"))
    monkeypatch.setattr(run, "TOKENS", {"cpu": 512, "cuda": 512})
    monkeypatch.setattr(run, "_LENGTH", 64)
    return tmp_path / "store"


@pytest.fixture
def kept(tiny_model, store, capsys):
    assert main(["quantise", "--model", str(tiny_model)]) == 0
    (file,) = store.glob("*/*")
    assert f"Saved in {file}" in capsys.readouterr().out
    return file


def quietly(*_):
    pass


def dense_model(case, folder, llama):
    if case == "latent":
        return save_case(folder, "deepseek_v3", first_k_dense_replace=3)
    if case == "k_types":
        return save_checkpoint(folder, **WHOLE_BLOCKS)
    return llama if case == "llama" else save_case(folder, case)


def logits(weights, tokens):
    model = Model(weights, CPU, torch.float32, len(tokens))
    return model.logits(model.forward(tokens, torch.zeros(cache_shape(model.spec, len(tokens))), 0))


@pytest.mark.parametrize(
    ("format", "plainly", "columns"),
    [("int4", int4.quantise, 300), ("q5_0", q5_0.quantise, 300), ("fp8", fp8.quantise_finely, 300)]
    + [(format, partial(k_quants.quantise, format), 512) for format in ("q4_k", "q5_k")],
)
def test_error_feedback_lowers_the_error_of_outputs_only_where_inputs_are_correlated(format, plainly, columns):
    torch.manual_seed(0)
    matrix, mixing = torch.randn(32, columns).bfloat16(), torch.randn(columns, 40)
    alone = plainly(matrix, torch.ones(columns))
    assert (Gptq().quantise(matrix, torch.eye(columns), format).codes != alone.codes).float().mean() < 0.002  # Ties.
    found = Gptq().quantise(matrix, mixing @ mixing.T + torch.eye(columns), format)
    errors = [((each.dequantise().float() - matrix.float()) @ mixing).norm() for each in (found, alone)]
    assert errors[0] < errors[1] / 3


@pytest.mark.parametrize("of_outputs", [False, True])
def test_a_refitted_matrix_makes_up_for_about_half_of_a_distortion_of_its_inputs(of_outputs):
    torch.manual_seed(0)
    matrix, distortion = torch.randn(24, 40), torch.eye(40) + 0.02 * torch.randn(40, 40)
    fit, (*sample, unseen) = LeastSquares(matrix, of_outputs), torch.randn(5, 500, 40)
    for inputs in sample:
        errors = inputs - inputs @ distortion
        fit.add(inputs @ distortion, errors @ matrix.T if of_outputs else errors)
    refitted, plain = ((unseen @ distortion @ each.T - unseen @ matrix.T).norm() for each in (fit.solve()[0], matrix))
    assert refitted < 0.55 * plain  # Damping leaves the rest.


@pytest.mark.parametrize("case", ["llama", "gemma3"])
def test_later_matrices_make_up_for_earlier_ones(tmp_path, tiny_model, monkeypatch, case):
    """Gemma's norms come between a matrix and the residual, so there only the inputs' errors can be undone."""
    torch.manual_seed(0)
    weights = load_weights(dense_model(case, tmp_path / "model", tiny_model))
    (*sample, unseen), add = torch.randint(12, (9, 96)), LeastSquares.add

    def error(file):
        quantise_on_text(weights, quantised_spec(weights.spec, "int4"), sample, torch.bfloat16, quietly).save(file)
        return (logits(StoredInt4(weights, file), unseen) - logits(weights, unseen)).norm()

    refitted = error(tmp_path / "refitted")
    monkeypatch.setattr(LeastSquares, "add", lambda fit, inputs, errors: add(fit, inputs, 0 * errors))
    alone = error(tmp_path / "alone")
    assert refitted < 0.95 * alone


def test_texts_that_share_a_batch_do_not_see_each_other(tmp_path, tiny_model, monkeypatch):
    def codes(batch):
        monkeypatch.setattr(on_text, "_BATCH", batch)
        quantise_on_text(weights, quantised_spec(weights.spec, "int4"), sample, torch.bfloat16, quietly).save(file)
        return load_file(file)["0.out.codes"].clone()

    torch.manual_seed(0)
    weights, file = load_weights(tiny_model), tmp_path / "kept"
    sample = [torch.randint(12, (length,)) for length in (40, 1, 17, 64, 9)]
    assert (codes(3) == codes(1)).float().mean() > 0.99  # Sums are in another order.


def test_the_head_is_rounded_with_error_feedback_in_slabs(tmp_path, tiny_model, monkeypatch):
    torch.manual_seed(0)
    weights, (*sample, unseen), add = load_weights(tiny_model), torch.randint(12, (9, 96)), LeastSquares.add
    monkeypatch.setattr(LeastSquares, "add", lambda fit, inputs, errors: add(fit, inputs, 0 * errors))
    monkeypatch.setattr(on_text, "_HEAD_ROWS", weights.spec.vocab // 3 + 1)
    file = tmp_path / "kept"
    quantise_on_text(weights, quantised_spec(weights.spec, "int4"), sample, torch.bfloat16, quietly).save(file)
    model = Model(weights, CPU, torch.float32, len(unseen))
    residual = model.forward(unseen, torch.zeros(cache_shape(model.spec, len(unseen))), 0)
    inputs = rms_norm(residual, model.final_norm, model.spec.rms_eps)
    plainly = fp8.quantise_finely(model.head.bfloat16(), inputs.square().mean(0)).dequantise(torch.float32)
    found = StoredInt4(weights, file).head(CPU, torch.float32)
    assert ((found - model.head) @ inputs.T).norm() < 0.9 * ((plainly - model.head) @ inputs.T).norm()


@pytest.mark.parametrize("factor", [0, float("inf")])
def test_a_layer_that_is_silent_or_overflows_is_named(factor):
    weights = Edited(spec := make_spec(64, 128), edit_layer=lambda index, layer: index and layer.mlp_norm.mul_(factor))
    with pytest.raises(ModelError, match="Layer 1 can't be calibrated"):
        quantise_on_text(weights, quantised_spec(spec, "int4"), [torch.arange(20)], torch.bfloat16, quietly)


def test_a_fifth_bit_halves_the_error_and_keeps_a_row_of_zeros():
    torch.manual_seed(0)
    matrix = torch.randn(64, 200).bfloat16().index_fill(0, torch.tensor(3), 0)
    four, five = (each.quantise(matrix, torch.ones(200)).dequantise(torch.float32) for each in (int4, q5_0))
    assert (five - matrix).norm() < 0.52 * (four - matrix).norm()
    assert not five[3].any()


@pytest.mark.parametrize("size", [1, 1e-3])
@pytest.mark.parametrize(("format", "other", "top"), [("q4_k", int4, 15), ("q5_k", q5_0, 31)])
def test_a_k_type_has_less_error_than_the_other_format_of_its_size(format, other, top, size):
    """Small weights' blocks have subnormal scales."""
    torch.manual_seed(0)
    matrix = (size * torch.randn(64, 512)).bfloat16().index_fill(0, torch.tensor(3), 0)
    found, plain = k_quants.quantise(format, matrix, torch.ones(512)), other.quantise(matrix, torch.ones(512))
    assert (found.dequantise() - matrix).norm() < 0.9 * (plain.dequantise(torch.float32) - matrix).norm()
    assert (found.codes.max(), found.multiples.max()) == (top, 63)
    assert not found.dequantise()[3].any()


def test_a_k_type_spares_the_columns_that_count_most():
    torch.manual_seed(0)
    matrix, importance = torch.randn(64, 256), torch.ones(256).index_fill(0, torch.arange(0, 256, 16), 100)
    weighted, alike = (k_quants.quantise("q4_k", matrix, each).dequantise() for each in (importance, torch.ones(256)))
    assert (weighted - matrix)[:, ::16].norm() < 0.7 * (alike - matrix)[:, ::16].norm()


@pytest.mark.parametrize("weight", [float("nan"), float("inf"), 1e9])
def test_a_weight_that_a_k_type_cannot_hold_is_a_flaw(weight):
    matrix = torch.randn(2, 256).index_fill(1, torch.tensor(7), weight)
    assert k_quants.quantise("q4_k", matrix, torch.ones(256)).flaw()


def test_the_estimate_for_each_matrix_is_near_the_divergence_that_rounding_it_alone_gives():
    def amplify(index, layer):
        layer.down.mul_(4 if index else 0.25)

    def rounding(place, name):
        def edit(index, layer):
            amplify(index, layer)
            if index == place:
                getattr(layer, name).copy_(int4.round_to_nearest(getattr(layer, name)).dequantise())

        return Edited(spec, edit_layer=edit)

    def predictions(weights):
        return torch.cat([logits(weights, text) for text in texts]).log_softmax(1)

    torch.manual_seed(0)
    weights = Edited(spec := make_spec(64, 128), edit_layer=amplify)
    texts = list(torch.randint(spec.vocab, (16, 48)))
    estimates, exact = estimate_divergences(weights, texts, quietly), predictions(weights)
    assert len(estimates) == 8
    assert max(estimates.values()) > 20 * min(estimates.values())
    for matrix, estimate in estimates.items():
        divergence = (exact.exp() * (exact - predictions(rounding(*matrix)))).sum(1).mean().item()
        assert estimate == pytest.approx(divergence, rel=0.35), matrix


def test_the_most_divergence_for_each_weight_wins_the_fifth_bit_within_a_tenth_more_bytes():
    spec = SHAPES["smollm2-1.7b"]
    divergences = {(index, name): 1.0 for index in range(24) for name in MATRICES} | {(9, "gate_up"): 3, (5, "out"): 0}
    mix = choose_mix(spec, divergences)
    wider = {(index, name) for index, layer in enumerate(mix.layers) for name, _ in layer.formats}
    assert {index for index, name in wider if name == "gate_up"} == {9}
    assert all((index, "qkv") in wider for index in range(24))
    assert 1.097 < mix.weight_bytes_per_token() / quantised_spec(spec, "int4").weight_bytes_per_token() <= 1.1


@pytest.mark.parametrize(
    ("shape", "name"),
    [("smollm2-1.7b", "int4 (q4_k+q5_k)"), ("qwen2.5-coder-7b", "int4 (q4_k+q5_k)"), ("smollm2-135m", "int4+q5_0")],
)
def test_a_model_takes_the_k_types_only_if_all_its_columns_are_whole_blocks(shape, name):
    spec = SHAPES[shape]
    divergences = {(index, name): 1.0 for index in range(len(spec.layers)) for name in MATRICES}
    assert format_name(choose_mix(spec, divergences)) == name


@pytest.mark.parametrize("case", ["llama", "k_types", "gemma3", "gemma4", "qwen3_5", "latent"])
def test_a_model_keeps_closer_to_itself_on_text_like_its_sample_and_closer_still_in_a_mix(tmp_path, tiny_model, case):
    folder = dense_model(case, tmp_path / "model", tiny_model)
    torch.manual_seed(0)
    weights, (*sample, unseen) = load_weights(folder), torch.randint(12, (9, 96))

    def error(each):
        return (logits(each, unseen) - logits(weights, unseen)).norm()

    def calibrated(mix, file):
        quantise_on_text(weights, mix, sample, torch.bfloat16, quietly).save(file)
        stored = StoredInt4(weights, file)
        assert stored.spec == mix
        return error(stored)

    plain = quantise(weights, "int4")
    mix = choose_mix(weights.spec, estimate_divergences(weights, sample[:2], quietly))
    assert calibrated(mix, tmp_path / "mix") < 0.9 * (alike := calibrated(plain.spec, tmp_path / "alike"))
    assert alike < 0.8 * error(plain)


@pytest.mark.parametrize(
    ("case", "five", "name"), [("llama", "q5_0", "int4+q5_0"), ("k_types", "q5_k", "int4 (q4_k+q5_k)")]
)
def test_the_fifth_bits_are_named_and_the_memory_check_counts_them(
    tmp_path, tiny_model, store, monkeypatch, case, five, name
):
    def kernel_memory(model, spec, backend, weights, context, placement):
        needs.append(placement.card_bytes(quantised_spec(spec, weights), context))

    needs, folder = [], dense_model(case, tmp_path / "model", tiny_model)
    assert main(["quantise", "--model", str(folder)]) == 0
    (kept,) = store.glob("*/*")
    monkeypatch.setattr("monokernel.runtime.engine.check_memory", kernel_memory)
    with Engine.load(folder, weights="int4", context=64) as engine:
        assert f"of the 8 matrices have 5 bits ({five}), so the kernel reads" in engine.info.note
        assert engine.info.weights == name
    stored = load_weights(folder)
    extra = StoredInt4(stored, kept).spec.weight_bytes - quantise(stored, "int4").spec.weight_bytes
    assert needs[-1] - needs[0] == extra > 0


@pytest.mark.parametrize(("version", "wider"), [(1, set()), (2, {(1, "down")})])
def test_a_file_of_an_earlier_version_still_opens(tiny_model, tmp_path, version, wider):
    """Its tensors are those of a file with no K types, and a byte's low half is the earlier column's."""
    weights, file = load_weights(tiny_model), tmp_path / "kept"
    mix = mixed_spec(weights.spec, "int4", wider)
    quantise_on_text(weights, mix, [torch.arange(99)], torch.bfloat16, quietly).save(file)
    file.write_bytes(file.read_bytes().replace(b'"version":"3"', b'"version":"%d"' % version))
    stored = StoredInt4(weights, file)
    codes = stored.quantised_layer(0, CPU, torch.bfloat16)[1]["down"].codes
    assert torch.equal(load_file(file)["0.down.codes"], codes[:, ::2] | codes[:, 1::2] << 4)
    assert stored.spec == mix
    assert ("5 bits" in stored.note) == bool(wider)


def test_only_int4_of_the_very_same_weights_finds_what_was_kept(tiny_model, tmp_path, kept):
    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    for format in ("int4", "fp8", None):
        with Engine.load(copy, weights=format, context=64) as engine:
            assert (str(kept) in (engine.info.note or "")) == (format == "int4")
            assert len(engine.generate(Request("Hi", max_tokens=3, ignore_eos=True)).token_ids) == 3
    tensors = load_file(tiny_model / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][-1, -1] += 1
    save_file(tensors, copy / "model.safetensors")
    assert find_int4(Source(copy), load_weights(copy)) is None


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda data: data[:-100], "cut off"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum is wrong"),
        (lambda data: data.replace(b'"version":"3"', b'"version":"4"'), "not in version 1 to 3"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_with_its_remedy(tiny_model, kept, edit, named):
    kept.write_bytes(edit(kept.read_bytes()))
    with pytest.raises(ModelError, match=f"{kept.name}.*{named}.*run `monokernel quantise` again"):
        Engine.load(tiny_model, weights="int4")


def test_the_sample_is_shorter_where_memory_is_scarce(tiny_model, monkeypatch, capsys):
    monkeypatch.setattr(run, "free_bytes", lambda device: 100 * 64 * load_weights(tiny_model).spec.hidden)
    assert main(["quantise", "--model", str(tiny_model)]) == 0
    assert "against 100 tokens" in capsys.readouterr().out


def test_a_run_out_of_memory_leaves_the_earlier_file_and_suggests_no_flag(tiny_model, kept, monkeypatch, capsys):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    earlier = kept.read_bytes()
    monkeypatch.setattr(Gptq, "quantise", fail)
    assert main(["quantise", "--model", str(tiny_model)]) == 1
    assert "too little GPU memory for this model; use a smaller model" in capsys.readouterr().err
    assert [each.read_bytes() for each in kept.parent.iterdir()] == [earlier]


def test_a_model_with_experts_is_refused_from_its_config(tmp_path, capsys):
    folder = save_checkpoint(tmp_path / "model", "qwen3_moe")
    (folder / "model.safetensors").unlink()
    assert main(["quantise", "--model", str(folder)]) == 1
    assert "has experts" in capsys.readouterr().err
