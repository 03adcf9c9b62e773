"""Laneformer checkpoints, and its forward pass in FP64 from the stored tensors, which shares no code with ours."""

import json

import torch
from safetensors.torch import load_file, save_file

from .tokenizer import EOS, save_tokenizer, toy_tokenizer

TINY = {
    "model_type": "laneformer",
    "dtype": "float32",
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 5,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 320,
    "max_position_embeddings": 1024,
    "eos_token_id": EOS,
    "num_lanes": 4,
    "broadcast_delay": 2,
    "use_attention_comm": True,
    "use_mlp_comm": True,
    "use_early_comm": False,
    "pre_norm_lane_agg": False,
    "lm_head_type": "replicate",
    "replicated_rmsn_scale": True,
    "sliding_window": 12,
    "swa_layers": [0, 1, 3],
    "rope_theta": 500.0,
    "norm_eps": 1e-3,
}


def save_laneformer(folder, seed=0, **changes):
    config, generator = TINY | changes, torch.Generator().manual_seed(seed)
    lanes, hidden, vocab = config["num_lanes"], config["hidden_size"], config["vocab_size"]
    head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
    q, kv = (config[key] * head_dim // lanes for key in ("num_attention_heads", "num_key_value_heads"))
    width, split = config["intermediate_size"] // lanes, config["lm_head_type"] == "vocab_parallel"
    layer = {"attention_norm": (hidden,), "ffn_norm": (hidden,), "attention.wq": (lanes, q, hidden)}
    layer |= {f"attention.{name}": (lanes, kv, hidden) for name in ("wk", "wv")}
    layer |= {f"feed_forward.{name}": (lanes, width, hidden) for name in ("w1", "w3")}
    layer |= {"attention.wo": (lanes, hidden, q), "feed_forward.w2": (lanes, hidden, width)}
    shapes = {f"model.layers.{n}.{name}": layer[name] for n in range(config["num_hidden_layers"]) for name in layer}
    shapes |= {"model.tok_embeddings": (vocab, hidden), "model.norm": (hidden,)}
    shapes["lm_head"] = (lanes, vocab // lanes, hidden) if split else (vocab, hidden)

    def draw(shape):
        noise = torch.randn(shape, generator=generator)
        return (1 + 0.2 * noise if len(shape) == 1 else noise * hidden**-0.5).to(getattr(torch, config["dtype"]))

    folder.mkdir(parents=True, exist_ok=True)
    save_file({f"{name}.weight": draw(shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return save_tokenizer(folder, toy_tokenizer(vocab))


def laneformer_logits(folder, ids):
    """Teacher-forced, [position, vocab]."""
    config = json.loads((folder / "config.json").read_text())
    stored = {name[:-7]: each.double() for name, each in load_file(folder / "model.safetensors").items()}
    lanes, delay = config["num_lanes"], config["broadcast_delay"]

    def norm(x, name):
        return stored[name] * x / (x.square().mean(-1, keepdim=True) + config["norm_eps"]).sqrt()

    def attention(n, lane, x):
        u, at = norm(x, f"model.layers.{n}.attention_norm"), torch.arange(len(ids))
        wq, wk, wv, wo = (stored[f"model.layers.{n}.attention.w{name}"][lane] for name in "qkvo")
        size = len(wq) * lanes // config["num_attention_heads"]
        angles = at[:, None] * config["rope_theta"] ** (-torch.arange(0, size, 2).double() / size)
        seen = at[None] <= at[:, None]
        if n in config["swa_layers"]:
            seen &= at[None] > at[:, None] - config["sliding_window"]

        def turn(z):
            return torch.view_as_real(torch.complex(z[:, ::2], z[:, 1::2]) * (1j * angles).exp()).flatten(1)

        queries, keys, values = ((u @ w.T).split(size, 1) for w in (wq, wk, wv))
        heads = []
        for j, query in enumerate(queries):
            own = j // (len(queries) // len(keys))
            scores = turn(query) @ turn(keys[own]).T / size**0.5
            heads.append(scores.masked_fill(~seen, -torch.inf).softmax(1) @ values[own])
        return torch.cat(heads, 1) @ wo.T

    def ffn(n, lane, x):
        u = norm(x, f"model.layers.{n}.ffn_norm")
        w1, w2, w3 = (stored[f"model.layers.{n}.feed_forward.w{name}"][lane] for name in "123")
        return ((u @ w1.T) * (u @ w1.T).sigmoid() * (u @ w3.T)) @ w2.T

    xs, made = [stored["model.tok_embeddings"][list(ids)]] * lanes, {}
    for n in range(config["num_hidden_layers"]):
        for module in (attention, ffn):
            now = made[module, n] = [module(n, lane, x) for lane, x in enumerate(xs)]
            for lane in range(lanes):
                if n >= delay:
                    update = now[lane] + sum(made[module, n - delay][k] for k in range(lanes) if k != lane)
                else:
                    update = sum(now) if config["use_early_comm"] else lanes**0.5 * now[lane]
                xs[lane] = xs[lane] + update

    head = stored["lm_head"]
    if config["pre_norm_lane_agg"]:
        return (norm(sum(xs), "model.norm") @ head.T).float()
    if config["lm_head_type"] == "replicate":
        return (sum(norm(x, "model.norm") for x in xs) / lanes @ head.T).float()
    return torch.cat([norm(x, "model.norm") @ head[lane].T for lane, x in enumerate(xs)], 1).float()
