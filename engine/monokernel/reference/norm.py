"""RMSNorm, in FP32."""

import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], None if weight is None else weight.float(), eps)


def norm_if_any(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """For a norm that a layer may lack."""
    return x if weight is None else rms_norm(x, weight, eps)
