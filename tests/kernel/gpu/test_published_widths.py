"""The reference and the kernel in BF16, at published widths and long positions, against transformers in FP32."""

import pytest
import torch

from monokernel.reference.model import Model, cache_shape
from tests.kernel.rig import Rig, divergence, forced_logits, gpu_as
from tests.support.checkpoints import load_weights, reference_logits, save_checkpoint
from tests.support.families import PUBLISHED

pytestmark = pytest.mark.gpu
DEVICE, LENGTH, CHUNK, STEPS = "cuda", 4400, 2048, 32
LENGTHS = {"devstral-small-2": 8400}  # Its queries grow from 8,192.


def reference_in_pieces(weights, ids):
    model, length = Model(weights, torch.device(DEVICE), torch.bfloat16, len(ids)), len(ids)
    cache = model.embedding.new_zeros(cache_shape(model.spec, length))
    starts = [*range(0, length - STEPS, CHUNK), *range(length - STEPS, length)]
    pieces = zip(starts, ids.to(DEVICE).tensor_split(starts[1:]), strict=True)
    return torch.cat([model.logits(model.forward(piece, cache, start, length=length)) for start, piece in pieces])


@pytest.mark.parametrize("name", PUBLISHED)
def test_they_are_as_close_to_fp32_as_transformers_in_bf16(tmp_path, name):
    family, config = PUBLISHED[name]
    folder, length = save_checkpoint(tmp_path, family, device=DEVICE, tokens=400, **config), LENGTHS.get(name, LENGTH)
    ids = torch.randint(config["vocab_size"], (length,), generator=torch.Generator().manual_seed(0))
    exact, rounded = (reference_logits(folder, ids.tolist(), each, DEVICE) for each in (torch.float32, torch.bfloat16))
    weights, usual = load_weights(folder), divergence(exact, rounded)

    def check(label, found, first):
        ours, theirs = divergence(exact[first : first + len(found)], found), usual[first : first + len(found)]
        print(f"{name}, {label} from {first}: median KL {ours.median():.2e}; transformers {theirs.median():.2e}")
        assert ours.median() <= (1.5 if len(found) > STEPS else 2) * theirs.median()
        # Where rounding sways a near-tie of experts, either side is far off, and those few positions rule the mean.
        assert (
            ours.quantile(0.8) <= 3 * theirs.quantile(0.8) if weights.spec.experts else ours.mean() <= 2 * theirs.mean()
        )

    found = reference_in_pieces(weights, ids)
    check("the reference", found, 0)
    check("the reference", found[-STEPS:], length - STEPS)
    # From nothing, across the change to long splits, and at the end. LongRoPE gives a shorter text other logits.
    spans = [(0, 300), (2000, 2100), (length - 300, length)][2 * weights.spec.is_long(length) :]
    for card in ("gpu", "small card")[
        : 1 + (name != "deepseek-v3")
    ]:  # That has more heads than the small card has SMs.
        backend = Rig(weights, gpu_as(card), length, 1 if card == "gpu" else None, check=True).backend
        for first, end in spans:
            check(f"the kernel on the {card}", found := forced_logits(backend, ids[:end].tolist(), first), first)
            if multi := backend.kernels.multi:
                assert torch.equal(forced_logits(backend, ids[:end].tolist(), first, multi.step_tokens), found)
    (folder / "model.safetensors").unlink()
