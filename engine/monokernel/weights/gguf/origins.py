"""Where in a GGUF file each of a checkpoint's tensors is, and how to undo what llama.cpp's converter did to it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import gguf
import torch
from torch import Tensor

from ...errors import ModelError
from ...model.formats import SHORT, Format
from ...model.mixers import DeltaNet, LatentAttention
from ...model.spec import ModelSpec
from ..formats import ggml
from ..formats.matrix import Quantised, keeps_runs
from ..safetensors_io import Shape, Stored
from .header import Header, inconsistent
from .values import is_readable, unpack, widen

_NAME = re.compile(r"model\.layers\.(\d+)\.(.+)")
_EXPERT = re.compile(r"experts\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")
# Within a layer, those that the gguf package does not map.
_KEYS = {
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
_PAIRED_ROPE = ("llama", "mistral3", "smollm3")
_TILED_VALUES = ("qwen35", "qwen35moe")


@dataclass(frozen=True)
class Origin:
    parts: tuple[Stored, ...]
    undo: Callable[..., Tensor] = lambda values: values  # Takes each part's values.
    axis: int = 0  # For a matrix of one part, `undo` only picks and reorders along this.

    @property
    def format(self) -> Format | None:
        """The kernel's that holds this matrix. Columns that share a scale must stay together."""
        if len(self.parts) > 1 or (stored := ggml.TYPES.get(self.parts[0].dtype)) is None:
            return None
        formats = (stored, SHORT.get(stored, stored))
        return next((each for each in formats if not self.axis or keeps_runs(self._order, each)), None)

    def quantised(self, device: torch.device) -> Quantised:
        matrix = unpack(self.parts[0], device)
        if self.axis:
            return (matrix if self.format == matrix.format else matrix.shortened()).take_columns(self._order)
        return matrix if torch.equal(self._order, torch.arange(matrix.shape[0])) else matrix.take_rows(self._order)

    @property
    def _order(self) -> Tensor:
        return self.undo(torch.arange(self.parts[0].shape[self.axis]).unsqueeze(1 - self.axis)).flatten()

    def read(self, device: torch.device) -> Tensor:
        return self.undo(*(widen(part, device) for part in self.parts))


class Origins:
    def __init__(self, header: Header, spec: ModelSpec) -> None:
        self._header, self._spec = header, spec
        family = next(family for family, name in gguf.MODEL_ARCH_NAMES.items() if name == header.architecture)
        self._keys = gguf.get_tensor_name_map(family, len(spec.layers))
        self.unused = set(header.tensors)

    def of(self, name: str, shape: Shape) -> Origin:
        """Checks that the file has it, in this shape."""
        index, rest = (int(found[1]), found[2]) if (found := _NAME.fullmatch(name)) else (0, name)
        mixer, block = self._spec.layers[index].mixer, f"blk.{index}."
        if expert := _EXPERT.search(rest):
            return Origin((self._expert(block, int(expert[1]), expert[2], expert[3], shape),))
        if isinstance(mixer, LatentAttention) and "kv_b_proj" in rest and self._has(f"{block}attn_k_b.weight"):
            keys = self.take(f"{block}attn_k_b.weight", (mixer.heads, mixer.kv_rank, mixer.plain_dim))
            values = self.take(f"{block}attn_v_b.weight", (mixer.heads, mixer.value_dim, mixer.kv_rank))
            return Origin((keys, values), lambda k, v: torch.cat([k.mT, v.to(k.device)], 1).flatten(0, 1))
        halves = ("linear_attn.in_proj_b.weight", "linear_attn.in_proj_a.weight")
        if isinstance(mixer, DeltaNet) and rest in halves and self._has(f"{block}ssm_ba.weight"):
            both = self.take(f"{block}ssm_ba.weight", (2 * shape[0], shape[1]))  # By key head.
            return Origin(
                (both,), lambda x: x.view(mixer.key_heads, 2, -1)[:, halves.index(rest)].reshape(shape[0], -1)
            )

        suffixed = name if name.endswith((".weight", ".bias")) else f"{name}.weight"
        key = block + _KEYS[rest] if rest in _KEYS else self._keys.get_name(suffixed, (".weight", ".bias"))
        stored = (self.take(key or name, shape),)
        if isinstance(mixer, DeltaNet) and rest.startswith("linear_attn."):
            return Origin(stored, partial(self._of_delta_net, mixer, rest), axis=int("out_proj" in rest))
        if self._spec.names.zero_centred_norms and rest.endswith("norm.weight"):
            return Origin(stored, lambda x: x.float() - 1)
        if self._header.architecture in _PAIRED_ROPE and rest.startswith(("self_attn.q_proj", "self_attn.k_proj")):
            # There the two channels that RoPE turns together are neighbours. Here they are half a head apart.
            pairs = (-1, self._spec.layers[index].attention.head_dim // 2, 2)
            return Origin(stored, lambda x: torch.unflatten(x, 0, pairs).transpose(1, 2).flatten(0, 2))
        return Origin(stored)

    def take(self, key: str, shape: Shape) -> Stored:
        """Axes of length 1 are dropped by some writers, and by no rule."""
        if (stored := self._header.tensors.get(key)) is None:
            raise inconsistent(self._header.file, f"it lacks {key}, which its metadata calls for")
        if [size for size in stored.shape if size > 1] != [size for size in shape if size > 1]:
            problem = f"{key} has the shape {list(stored.shape)}, and its metadata implies {list(shape)}"
            raise inconsistent(stored.file, problem)
        if not is_readable(stored):
            raise ModelError(f"{stored.file}: {key} is {stored.dtype}, which is not read; use another, such as Q4_K_M")
        self.unused.discard(key)
        return replace(stored, shape=shape)

    def _has(self, key: str) -> bool:
        return key in self._header.tensors

    def _expert(self, block: str, index: int, matrix: str, part: str, shape: Shape) -> Stored:
        """One tensor holds a matrix of all of a layer's experts, and may hold each one's gate and up together."""
        assert self._spec.experts
        count, fused = self._spec.experts.count, f"{block}ffn_gate_up_exps.{part}"
        if matrix == "down" or not self._has(fused):
            return self.take(f"{block}ffn_{matrix}_exps.{part}", (count, *shape)).row(index)
        both = self.take(fused, (count, 2 * shape[0], *shape[1:])).row(index)
        return replace(both, shape=(2, *shape)).row(matrix == "up")

    def _of_delta_net(self, net: DeltaNet, name: str, values: Tensor) -> Tensor:
        """Qwen3.5's files have each key head's first value head, then each one's second, and so on."""
        if name.endswith("A_log"):
            values = values.neg().log()
        if self._header.architecture not in _TILED_VALUES or name.endswith("norm.weight"):
            return values
        axis = int("out_proj" in name)
        first = net.conv_dim - net.out_dim if "in_proj_qkv" in name or "conv1d" in name else 0  # Queries and keys.
        kept, tiled = torch.tensor_split(torch.arange(values.shape[axis], device=values.device), [first])
        by_key_head = tiled.view(net.value_heads // net.key_heads, net.key_heads, -1).transpose(0, 1).flatten()
        return values.index_select(axis, torch.cat([kept, by_key_head]))
