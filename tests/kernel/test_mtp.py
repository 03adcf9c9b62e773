"""A model's own MTP layer as the kernel's drafter: it computes what its reference does, and changes no token."""

from dataclasses import replace

import pytest

from monokernel.backends.cuda.runtime import CudaRuntime
from monokernel.model.drafter import mtp_spec
from monokernel.model.presets import shortened
from monokernel.quantise.at_load import quantise
from monokernel.request import Sampling
from monokernel.weights.drafter import random_drafter
from monokernel.weights.random import RandomWeights
from tests.support.families import spec_of

from .drafter_chains import chain_errors
from .rig import Edited, Rig, random_tokens, sharpen_attention, together

NOISE = Sampling(temperature=1e6, seed=1)  # Target and drafter then choose by the same noise alone.
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 67}
QWEN = HEADS | {"num_hidden_layers": 1, "layer_types": ["full_attention"], "head_dim": 160}
GLM = HEADS | {"num_hidden_layers": 2, "q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 32}
GLM |= {"qk_rope_head_dim": 32, "head_dim": 32, "v_head_dim": 32, "moe_intermediate_size": 64}
# Changes to the family's config, the drafter's format, and how far its keys and values may then be off.
CASES = {"qwen3_5": (QWEN, "int4", 0.45), "glm4_moe_lite": (GLM, "fp8", 0.12)}


@pytest.fixture(scope="module", params=CASES)
def drafted(request, make_runtime):
    changes, format, bound = CASES[request.param]
    spec = spec_of(request.param, **changes)
    drafter = random_drafter(mtp_spec(spec), spec.vocab)
    tuning = {"draft_format": format, "split_tiles": 1, "short_splits": 2, "pass_threshold": -1.0}
    rig = Rig(Edited(spec, edit_layer=sharpen_attention), make_runtime(shared_bytes=130_000), 64, 2, drafter, **tuning)
    assert rig.backend.drafter, rig.backend.notes
    return rig, drafter, bound


def test_its_keys_and_values_are_the_references(drafted):
    rig, drafter, bound = drafted
    errors = sorted(chain_errors(rig, drafter))
    assert errors[0 if rig.spec.experts else -1] < bound, errors  # Rounding may swap two experts, and so end a match.


def check_it_drafts_and_no_text_changes(rig, *lengths):
    jobs = [rig.job(random_tokens(rig.spec, length), count, NOISE) for length, count in lengths]
    alone = [together(rig, [job])[0] for job in jobs]
    batches = list(rig.backend.decode(replace(jobs[0], speculate=True)))
    assert sum(verdict.drafted for batch in batches for verdict in batch.verdicts) >= jobs[0].max_tokens // 2
    assert together(rig, [replace(job, speculate=True) for job in jobs]) == alone


def test_it_drafts_beside_another_request_and_no_text_changes(drafted):
    check_it_drafts_and_no_text_changes(drafted[0], (9, 14), (2, 5))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "format"), [("qwen3.5-9b", None), ("qwen3.5-35b-a3b", "fp8"), ("glm-4.7-flash", None)]
)
def test_so_it_does_at_published_widths(shape, format):
    spec = replace(shortened(shape, 4), vocab=4096)
    drafter = random_drafter(mtp_spec(spec), spec.vocab)
    rig = Rig(quantise(RandomWeights(spec), format), CudaRuntime(), 2200, 2, drafter)
    assert rig.backend.drafter, rig.backend.notes
    check_it_drafts_and_no_text_changes(rig, (2000, 100), (30, 60))
