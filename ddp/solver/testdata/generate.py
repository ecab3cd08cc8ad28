"""Records what PyTorch's optimisers do to fixed gradients.

    python generate.py > optimizers.json

Inputs are multiples of 1/64, so they are exact in both precisions.
"""

import json
import random

import torch

SHAPES = {"matrix": [3, 7], "vector": [9], "scalar": []}
STEPS = 12
CASES = {
    "sgd": ("SGD", {}),
    "sgd_decay": ("SGD", {"lr": 0.1, "weight_decay": 0.05}),
    "momentum": ("SGD", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}),
    "nesterov": ("SGD", {"lr": 0.05, "momentum": 0.8, "nesterov": True, "weight_decay": 0.01}),
    "momentum_clipped": ("SGD", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01, "max_norm": 3.0}),
    "adam": ("Adam", {}),
    "adam_decay": ("Adam", {"lr": 0.02, "betas": [0.8, 0.95], "eps": 1e-3, "weight_decay": 0.1}),
    "adam_no_mean": ("Adam", {"lr": 0.02, "betas": [0.0, 0.9]}),
    "adamw": ("AdamW", {"lr": 0.02, "weight_decay": 0.1}),
    "adamw_clipped": ("AdamW", {"lr": 0.02, "weight_decay": 0.1, "max_norm": 3.0}),
}


def draw(name):
    return [random.randint(-64, 64) / 64 for _ in range(torch.Size(SHAPES[name]).numel())]


def run(kind, options, dtype, initial, steps):
    options = dict(options)
    max_norm = options.pop("max_norm", None)
    params = {n: torch.tensor(v, dtype=dtype).reshape(SHAPES[n]).requires_grad_() for n, v in initial.items()}
    optimizer = getattr(torch.optim, kind)(params.values(), **options)
    for step in steps:
        optimizer.zero_grad()
        for name, grad in step["gradients"].items():
            params[name].grad = torch.tensor(grad, dtype=dtype).reshape(SHAPES[name])
        if max_norm:
            torch.nn.utils.clip_grad_norm_(params.values(), max_norm)
        optimizer.param_groups[0]["lr"] *= step["rate_factor"]
        optimizer.step()
    return {name: p.flatten().tolist() for name, p in params.items()}


def main():
    random.seed(1)
    initial = {name: draw(name) for name in SHAPES}
    # Each parameter sits some steps out, and the vector misses the first.
    unused = {0: "vector", 3: "matrix", 4: "scalar", 5: "vector", 6: "vector"}
    steps = [
        {"rate_factor": 0.5 if i == 7 else 1, "gradients": {n: draw(n) for n in SHAPES if n != unused.get(i)}}
        for i in range(STEPS)
    ]
    cases = [
        {
            "name": name,
            "kind": kind,
            "options": options,
            "final": {t: run(kind, options, getattr(torch, t), initial, steps) for t in ("float32", "float64")},
        }
        for name, (kind, options) in CASES.items()
    ]
    record = {"torch_version": torch.__version__, "shapes": SHAPES, "initial": initial, "steps": steps, "cases": cases}
    print(json.dumps(record, separators=(",", ":")))


main()
