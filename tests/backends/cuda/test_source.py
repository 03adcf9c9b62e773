"""kernels/config.example.cuh shows what the generator writes. To write it anew, run this file as a script."""

import re
import shutil
from dataclasses import replace

from monokernel.backends.cuda import source
from monokernel.backends.cuda.plan import Plan, multi_token
from monokernel.backends.cuda.probe import Gpu
from monokernel.backends.cuda.source import decode_config, moe_prefill_program, pointwise_program, repack_program
from monokernel.learn.student import drafter_shape
from monokernel.model.presets import SHAPES
from monokernel.paths import KERNELS

EXAMPLE = KERNELS / "config.example.cuh"
HEADING = """\
// What monokernel/backends/cuda/source.py declares in front of decode.cuh, here for SmolLM2-1.7B with a drafter on an
// H100. Nothing includes it: it is for grep and clangd. tests/backends/cuda/test_source.py writes it.
// clang-format off
"""
H100 = Gpu("NVIDIA H100 80GB HBM3", (9, 0), 132, 227 * 1024, 80 << 30)


def example():
    spec = SHAPES["smollm2-1.7b"]
    routed = Plan(SHAPES["qwen3-coder-30b-a3b"], H100)
    prefill = (moe_prefill_program(routed).source + pointwise_program(routed).source).splitlines()
    return "".join(
        [
            HEADING,
            decode_config(multi_token(Plan(spec, H100), drafter_shape(spec, 512))),
            "// In front of moe_prefill.cuh or pointwise.cuh, for Qwen3-Coder-30B-A3B, there is also:\n",
            *(
                line + "\n"
                for line in prefill
                if re.search("kMoe(Groups|Staged|Res)|kStagedPicks|kPointwiseBlocks", line)
            ),
        ]
    )


def test_the_example_is_fresh():
    assert EXAMPLE.read_text() == example()


def test_it_has_every_constant_that_any_program_is_given():
    plan = Plan(SHAPES["gpt-oss-20b"], replace(H100, capability=(8, 6)))
    written = decode_config(plan) + repack_program(plan).source + moe_prefill_program(plan).source
    assert set(re.findall(r"\bk[A-Z]\w+", written)) <= set(re.findall(r"\bk[A-Z]\w+", EXAMPLE.read_text()))


def test_a_kernels_digest_changes_with_each_file_that_it_includes(tmp_path, monkeypatch):
    """Or a cache would serve a stale build."""
    folder = shutil.copytree(KERNELS, tmp_path / "kernels")
    monkeypatch.setattr(source, "KERNELS", folder)
    digest = source._digest.__wrapped__
    for kernel in folder.glob("*.cuh"):
        files, seen = [kernel], {digest(kernel.stem)}
        for file in files:
            names = re.findall(r'#include ["<](.+\.cuh)', text := file.read_text())
            files += {folder / name for name in names} - set(files)
            file.write_text(text + "\n")
            seen.add(digest(kernel.stem))
        assert len(seen) == 1 + len(files), kernel.name


if __name__ == "__main__":
    EXAMPLE.write_text(example())
