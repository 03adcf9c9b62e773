"""Random checkpoints of any family and size, saved by transformers, and transformers' logits for them."""

import json
from pathlib import Path

import torch

from .tokenizer import EOS, SIZE, save_tokenizer, toy_tokenizer

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
TINY = {
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 320,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": EOS,
}


def save_checkpoint(
    folder, family="llama", *, dtype=torch.bfloat16, seed=0, shard_size="50GB", tokens=None, device="cpu", **config
):
    """`config` overrides TINY, in config.json's names. The tokenizer has `tokens` ids: by default, one per row.

    Norm weights and biases are random too, so that skipping or swapping one shows in the logits.
    """
    import transformers

    transformers.logging.disable_progress_bar()
    settings = TINY | config
    settings.setdefault("head_dim", settings["hidden_size"] // settings["num_attention_heads"])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(family, **settings), dtype=dtype
        )
    model.to_empty(device=device).tie_weights()
    generator = torch.Generator(device).manual_seed(seed)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            mean, deviation = 0.0, parameter.shape[1] ** -0.5
        else:
            mean, deviation = (0.0 if name.endswith("bias") else 1.0), 0.2
        parameter.data.normal_(mean, deviation, generator=generator)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return save_tokenizer(folder, toy_tokenizer(tokens or max(SIZE, settings["vocab_size"])))


def reference_logits(folder, ids, dtype=torch.float32, device="cpu"):
    """transformers' teacher-forced logits, [position, vocab], in FP32 on the CPU."""
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    with torch.inference_mode():
        return model(torch.tensor([list(ids)], device=device)).logits[0].float().cpu()


def load_weights(folder):
    from monokernel.checkpoint import Checkpoint
    from monokernel.hub import Source

    return Checkpoint(Source(Path(folder)))


def edit_json(path, *, remove=(), **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if key not in remove}))
