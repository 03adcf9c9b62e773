"""Lets autograd follow the reference's forward pass, which is written for inference."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


@contextmanager
def recording() -> Iterator[None]:
    """The forward pass overwrites some of the tensors that the backward one needs, so copies are saved.

    A copy may have other strides, which SDPA's fused backends would not take.
    """
    copies = torch.autograd.graph.saved_tensors_hooks(lambda each: each.detach().clone(), lambda each: each)
    with torch.enable_grad(), copies, sdpa_kernel(SDPBackend.MATH):
        yield
