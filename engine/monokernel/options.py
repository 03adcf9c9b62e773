"""What a user can pick, and gets by default. It imports nothing of ours, so that `--help` can show it at once."""

from collections.abc import Callable

BASELINES = ("compiled", "transformers")
BACKENDS = ("auto", "monokernel", "pytorch", *BASELINES)
WEIGHT_FORMATS = ("fp8", "int4")
KV_FORMATS = ("fp8",)
GPU_MODEL = "Qwen/Qwen2.5-Coder-1.5B-Instruct"
CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_CONTEXT_CAP = 32_768
DEFAULT_BATCH, MOST_BATCH = 4, 8
ESTIMATE_CONTEXT = 384  # Half way through a default run of `bench`.
MOST_GPUS = 256  # That the calculator takes.
GPU_COUNTS = (1, 2, 4, 8)  # That one engine runs on.

# Called with a stage's name, such as "Packing weights", and how many of its steps are done out of how many.
Progress = Callable[[str, int, int], None]
