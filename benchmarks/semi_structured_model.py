"""Times transformers' LlamaModel, dense and after `impl.sparsify`, by the wall clock, and checks that they agree.

It has 8 layers of Llama-3-8B's widths, in bfloat16, with random pruned weights and no cache of keys and values.
"""

import argparse
import copy
import sys
from functools import partial

import torch
from gpu_clock import Call, check, describe_machine, meets, take_turns, wall_timer
from torch import nn
from transformers import AutoModel, LlamaConfig
from wall_clock import print_header, print_row

import impl

CONFIG = LlamaConfig(
    hidden_size=4096, intermediate_size=14336, num_hidden_layers=8, num_attention_heads=32, num_key_value_heads=8
)
CASES = {  # name: tokens, the mode of torch.compile, the target
    "eager": (1, None, None),
    "prefill": (2048, None, 1.2),
    "compile": (1, "default", 0.9),
    "reduce-overhead": (1, "reduce-overhead", 1.25),
}
ERROR_LIMITS = {"2:4": 0.05, "2:4 float8": 0.5}  # random weights make much of each rounding


def build_models() -> dict[str, nn.Module]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        dense = AutoModel.from_config(CONFIG, dtype=torch.bfloat16).eval()
    sparse = impl.sparsify(dense, prune=True)
    dense = impl.densify(copy.deepcopy(sparse))
    return {"dense": dense, "2:4": sparse, "2:4 float8": impl.sparsify(copy.deepcopy(dense), dtype=torch.float8_e4m3fn)}


def warm_calls(models: dict[str, nn.Module], tokens: int, mode: str | None) -> dict[str, Call]:
    ids = torch.randint(CONFIG.vocab_size, (1, tokens), device="cuda")
    expected = models["dense"](ids, use_cache=False).last_hidden_state
    calls = {}
    for name, model in models.items():
        calls[name] = partial(torch.compile(model, mode=mode, fullgraph=True) if mode else model, ids, use_cache=False)
        for _ in range(3):  # a CUDA graph is warmed up, then captured, then replayed
            check(name, calls[name]().last_hidden_state, expected, ERROR_LIMITS.get(name, 0.05))
    return calls


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="by default, all")
    names = parser.parse_args().case or CASES
    print(f"{describe_machine()}; microseconds a call\n")
    models, ratios = build_models(), {}
    print_header("case", "tokens", *models, "2:4 over dense")
    for name in names:
        tokens, mode, _ = CASES[name]
        torch.compiler.reset()
        calls = warm_calls(models, tokens, mode)
        times = take_turns({label: wall_timer(call, 30 if mode else 8) for label, call in calls.items()})
        ratios[name] = times["dense"] / times["2:4"]
        print_row(name, tokens, *times.values(), f"{ratios[name]:.2f}x")
    verdicts = [meets(name, ratio, target) for name, ratio in ratios.items() if (target := CASES[name][2])]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
