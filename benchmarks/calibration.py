"""Measures `impl.sparsify(model, calibration=...)`: what it keeps of a model's quality, and how long it takes.

python benchmarks/calibration.py quality    perplexity of SmolLM2-135M-Instruct on Python's manual, on the CPU
python benchmarks/calibration.py time       minutes for Llama-2-7B's sizes with random weights, on a GPU
"""

import argparse
import copy
import math
import sys
import time
from pydoc_data.topics import topics

import torch
import transformers
from gpu_clock import describe_machine
from wall_clock import print_header, print_row

import impl

SMALL_MODEL, PERPLEXITY_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct", 27  # for the text of Python 3.11
LAYERS, BATCHES, TOKENS, MINUTES_TARGET = 32, 128, 2048, 10


def quality() -> bool:
    text = " ".join(" ".join(topics[key] for key in sorted(topics)).split())[:120_000]
    ids = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)(text, return_tensors="pt").input_ids[0]
    batches, test = list(ids[: 16 * 256].view(16, 1, 256)), ids[20_000 : 20_000 + 3 * 256].view(3, 256)
    dense = transformers.AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32).eval()
    models = [
        dense,
        *(impl.sparsify(copy.deepcopy(dense), **how) for how in ({"prune": True}, {"calibration": batches})),
    ]
    with torch.no_grad():
        perplexities = [math.exp(model(test, labels=test).loss) for model in models]
    print_header("dense", "prune=True", "calibration=")
    print_row(*perplexities)
    return perplexities[-1] <= PERPLEXITY_TARGET


def duration(layers: int) -> bool:
    print(describe_machine())
    config = transformers.LlamaConfig(num_hidden_layers=layers)  # its defaults are Llama-2-7B's
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        batches = list(torch.randint(config.vocab_size, (BATCHES, 1, TOKENS)))
    start = time.perf_counter()
    impl.sparsify(model, calibration=batches)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    print(f"{layers} layers and the head: {seconds:.0f} s, {torch.cuda.max_memory_allocated() / 1e9:.1f} GB at most")
    return seconds * LAYERS / layers <= 60 * MINUTES_TARGET


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["quality", "time"])
    parser.add_argument("--layers", type=int, default=LAYERS, help="time only this many")
    options = parser.parse_args()
    torch.manual_seed(0)
    return 0 if (quality() if options.what == "quality" else duration(options.layers)) else 1


if __name__ == "__main__":
    sys.exit(main())
