"""Writes checkpoints in each published layout, with word arithmetic that shares nothing with the reader."""

import re
import shutil
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json


def compressed(format="float-quantized", **weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": False}
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
E4M3 = {"type": "float", "num_bits": 8}
W4 = {"format": "pack-quantized", "type": "int", "num_bits": 4, "strategy": "group", "group_size": 64}
FP4 = {"format": "nvfp4-pack-quantized", "type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}


def words(values, order=range(8)):
    """Eight values of the last axis to an int32, with `order[0]` in the lowest bits."""
    return sum(values[..., place::8] << 4 * nibble for nibble, place in enumerate(order)).int()


def spread(grid, shape, block):
    return grid.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]


def grid_of_scales(shape, block, size):
    """Six bits each, so that no dtype rounds them."""
    return torch.randint(32, 64, (-(-shape[0] // block[0]), -(-shape[1] // block[1]))) * size


@dataclass(frozen=True)
class Fp8:
    config: dict
    block: tuple  # 0 stands for a whole side.
    scale_name: str = "weight_scale"
    scale_shape: tuple | None = None

    def write(self, shape):
        block = [side or whole for side, whole in zip(self.block, shape, strict=True)]
        codes, scales = (torch.randn(shape) * 50).to(torch.float8_e4m3fn), grid_of_scales(shape, block, 2.0**-15)
        stored = scales if self.scale_shape is None else scales.reshape(self.scale_shape)
        tensors = {"weight": codes, self.scale_name: stored, "input_scale": torch.tensor(0.5)}
        return tensors, codes.float() * spread(scales, shape, block)


@dataclass(frozen=True)
class Int4:
    config: dict
    layout: str
    group: int = 128

    def write(self, shape):
        block = (1, self.group or shape[1])
        codes, scales = torch.randint(16, shape), grid_of_scales(shape, block, 2.0**-12).half()
        zeros = torch.full(scales.shape, 8) if self.layout == "symmetric" else torch.randint(16, scales.shape)
        if self.layout == "awq":
            order = (0, 2, 4, 6, 1, 3, 5, 7)
            tensors = {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order), "scales": scales.T}
        elif self.layout in ("v1", "v2"):
            stored = (zeros - 1) % 16 if self.layout == "v1" else zeros
            tensors = {"qweight": words(codes).T, "qzeros": words(stored.T), "scales": scales.T}
            tensors |= {"g_idx": (torch.arange(shape[1]) // block[1]).int(), "bias": torch.zeros(shape[0]).half()}
        else:
            tensors = {"weight_packed": words(codes), "weight_scale": scales, "weight_shape": torch.tensor(shape)}
            tensors |= {} if self.layout == "symmetric" else {"weight_zero_point": words(zeros.T).T}
        return tensors, (codes - spread(zeros, shape, block)) * spread(scales, shape, block).float()


@dataclass(frozen=True)
class Nvfp4:
    config: dict | None
    names: tuple = ("weight", "weight_scale_2", "input_scale")

    def write(self, shape):
        codes, scales = torch.randint(16, shape), (torch.rand(shape[0], shape[1] // 16) * 400).to(torch.float8_e4m3fn)
        whole = torch.tensor([2.0**14]) if "global" in self.names[1] else torch.tensor(2.0**-14)
        parts = (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), whole, torch.tensor(0.5)
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - codes // 8 * 2)
        meant = values * spread(scales.float(), shape, (1, 16)) / 2**14
        return dict(zip(self.names, parts, strict=True)) | {"weight_scale": scales}, meant


WRITERS = {
    "fp8 blocks": Fp8(BLOCKS, (128, 128), "weight_scale_inv"),
    "fp8 per tensor": Fp8({"quant_method": "fp8", "ignored_layers": ["lm_head"]}, (0, 0), scale_shape=()),
    "fbgemm": Fp8({"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["lm_head"]}, (1, 0)),
    "compressed per tensor": Fp8(compressed(**E4M3, strategy="tensor"), (0, 0), scale_shape=(1,)),
    "compressed per channel": Fp8(compressed(**E4M3, strategy="channel"), (1, 0)),
    "compressed blocks": Fp8(compressed(**E4M3, strategy="block", block_structure=[128, 64]), (128, 64)),
    "modelopt fp8": Fp8({"quant_method": "modelopt", "quant_algo": "FP8"}, (0, 0), scale_shape=()),
    "awq": Int4(AWQ, "awq"),
    "gptq": Int4(GPTQ, "v1"),
    "gptq per row": Int4(GPTQ | {"group_size": -1, "desc_act": True}, "v1", 0),
    "gptq v2": Int4(GPTQ | {"checkpoint_format": "gptq_v2", "group_size": 64}, "v2", 64),
    "compressed int4": Int4(compressed(**W4, symmetric=False), "packed", 64),
    "compressed int4 symmetric": Int4(compressed(**W4), "symmetric", 64),
}
# In groups of fewer than 64 columns, or no multiple of it.
NARROW = {
    "awq 32": Int4(AWQ | {"group_size": 32}, "awq", 32),
    "gptq 32": Int4(GPTQ | {"group_size": 32}, "v1", 32),
    "compressed int4 32": Int4(compressed(**W4 | {"group_size": 32}, symmetric=False), "packed", 32),
    "fp8 narrow blocks": Fp8(BLOCKS | {"weight_block_size": [32, 80]}, (32, 80), "weight_scale_inv"),
    "modelopt nvfp4": Nvfp4({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}),
    "modelopt nvfp4 with no word in the config": Nvfp4(None),
    "compressed nvfp4": Nvfp4(compressed(**FP4), ("weight_packed", "weight_global_scale", "input_global_scale")),
}


def publish(base, folder, writer, modules=r"layers.*_proj(_\w+)?\.weight$"):
    """Two copies of `base` with new projections: in the writer's layout, and as the plain weights that it means."""
    torch.manual_seed(0)
    plain = load_file(base / "model.safetensors")
    stored = dict(plain)
    for name in [name for name in plain if re.search(modules, name)]:
        tensors, meant = writer.write(tuple(stored.pop(name).shape))
        plain[name] = meant.to(plain[name].dtype)
        stored = {name.removesuffix("weight") + suffix: part.contiguous() for suffix, part in tensors.items()} | stored
    for kind, tensors in (("quantised", stored), ("plain", plain)):
        shutil.copytree(base, folder / kind)
        save_file(tensors, folder / kind / "model.safetensors", metadata={"format": "pt"})
    edit_json(folder / "quantised" / "config.json", quantization_config=writer.config)
    return folder / "quantised", folder / "plain"
