"""The reference in BF16 at published widths and long positions, against transformers in FP32, on a GPU."""

import pytest
import torch

from monokernel.reference.model import Model, cache_shape
from tests.kernel.rig import divergence
from tests.support.checkpoints import load_weights, reference_logits, save_checkpoint
from tests.support.families import PUBLISHED

pytestmark = pytest.mark.gpu
DEVICE, LENGTH, CHUNK, STEPS = "cuda", 4400, 2048, 32
LENGTHS = {"devstral-small-2": 8400}  # Its queries grow from 8,192.


@pytest.mark.parametrize("name", PUBLISHED)
def test_it_is_as_close_to_fp32_as_transformers_in_bf16(tmp_path, name):
    family, config = PUBLISHED[name]
    folder, length = save_checkpoint(tmp_path, family, device=DEVICE, tokens=400, **config), LENGTHS.get(name, LENGTH)
    ids = torch.randint(config["vocab_size"], (length,), generator=torch.Generator().manual_seed(0))
    exact, rounded = (reference_logits(folder, ids.tolist(), each, DEVICE) for each in (torch.float32, torch.bfloat16))

    model = Model(load_weights(folder), torch.device(DEVICE), torch.bfloat16, length)
    cache = model.embedding.new_zeros(cache_shape(model.spec, length))
    starts = [*range(0, length - STEPS, CHUNK), *range(length - STEPS, length)]
    pieces = zip(starts, ids.to(DEVICE).tensor_split(starts[1:]), strict=True)
    found = torch.cat([model.logits(model.forward(piece, cache, start, length=length)) for start, piece in pieces])

    ours, theirs = divergence(exact, found), divergence(exact, rounded)
    print(
        f"{name}: median KL {ours.median():.2e} and mean {ours.mean():.2e}; {theirs.median():.2e}, {theirs.mean():.2e}"
    )
    # Where rounding sways a near-tie of experts, either side is far off, and those few positions rule the mean.
    assert ours.mean() <= (3 if model.spec.experts else 1.5) * theirs.mean()
    assert ours.median() <= 1.5 * theirs.median()
    assert ours[-STEPS:].median() <= 2 * theirs[-STEPS:].median()
    (folder / "model.safetensors").unlink()
