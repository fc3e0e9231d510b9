"""Times greedy generation on the CPU by a transformers model, dense and after `impl.sparsify`.

python benchmarks/semi_structured_cpu.py distilbert/distilgpt2 HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import copy
import sys
import time
from statistics import median

import torch
from torch import nn
from transformers import AutoModelForCausalLM
from wall_clock import print_header, print_row

import impl

PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 48, 24, 3
MOST_SLOWDOWN = 3


def milliseconds_a_token(model: nn.Module) -> float:
    prompt = torch.arange(PROMPT_TOKENS)[None] + 100
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    start = time.perf_counter()
    model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    return (time.perf_counter() - start) * 1e3 / NEW_TOKENS


def slowdown(name: str, dtype: torch.dtype) -> float:
    sparse = impl.sparsify(AutoModelForCausalLM.from_pretrained(name, dtype=dtype), prune=True)
    dense = impl.densify(copy.deepcopy(sparse))
    models = dense, sparse, impl.sparsify(copy.deepcopy(dense), dtype=torch.float8_e4m3fn)
    _warm_up, *rounds = ([milliseconds_a_token(model) for model in models] for _ in range(1 + ROUNDS))
    times = [median(column) for column in zip(*rounds)]
    print_row(name, str(dtype).removeprefix("torch."), *times, f"{times[1] / times[0]:.2f}x")
    return times[1] / times[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="names or folders for from_pretrained")
    names = parser.parse_args().models
    print(f"CPU, {torch.get_num_threads()} thread(s), torch {torch.__version__}; milliseconds a token\n")
    print_header("model", "dtype", "dense", "2:4", "2:4 float8", "2:4 time over dense")
    worst = max(slowdown(name, dtype) for name in names for dtype in (torch.float32, torch.bfloat16, torch.float16))
    return 0 if worst <= MOST_SLOWDOWN else 1


if __name__ == "__main__":
    sys.exit(main())
