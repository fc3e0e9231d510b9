"""Takes a transformers model through sparsify, save, load into a fresh process and compile, and compares its logits.

python benchmarks/semi_structured_logits.py distilbert/distilgpt2

The reference is the pruned dense model in float32. The peers are that model in the dtype under test, and with its
weights and inputs rounded to float8 by rows and their products summed in float32.
"""

import argparse
import copy
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn
from wall_clock import print_header, print_row

import impl

FLOAT8 = torch.float8_e4m3fn
MOST_EXCESS, FLOAT32_NOISE = 1.25, 1e-5  # two right computations round differently


def model_class(name: str) -> type:
    return getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])


@torch.no_grad()
def logits(model: nn.Module, device: str) -> Tensor:
    sequences = 64 if model.can_generate() else 2048  # a classifier has few logits for each
    tokens = torch.randint(2000, 20000, (sequences, 16), generator=torch.Generator().manual_seed(0))
    return model(tokens.to(device)).logits.float().cpu()


def load_and_compile(name: str, file: Path, device: str) -> Tensor:
    with torch.device("meta"):
        model = model_class(name)(transformers.AutoConfig.from_pretrained(name, use_cache=False)).eval()
    return logits(torch.compile(impl.load_model(model, file, device=device), fullgraph=True), device)


def in_a_fresh_process(name: str, model: nn.Module, device: str) -> Tensor:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as process:
        impl.save_model(model, file := Path(folder) / "model.safetensors")
        return process.submit(load_and_compile, name, file, device).result()


def rounded(rows: Tensor) -> Tensor:
    scale = rows.float().abs().amax(-1, keepdim=True).clamp(min=1e-30) / torch.finfo(FLOAT8).max
    return (rows / scale).to(FLOAT8).float() * scale


def float8_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return nn.functional.linear(rounded(x), rounded(weight), None if bias is None else bias.float()).to(x.dtype)


def pruned_twin(model: nn.Module, layers: list[str], in_float8: bool = False) -> nn.Module:
    twin = copy.deepcopy(model)
    for layer in map(twin.get_submodule, layers):
        weight = layer.weight.detach() if isinstance(layer, nn.Linear) else layer.weight.detach().t()
        weight.copy_(impl.prune_2_4(weight))
        if in_float8:
            layer.forward = partial(float8_linear, weight, layer.bias)
    return twin


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name or a folder for from_pretrained")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="bfloat16")
    options = parser.parse_args()
    name, device = options.model, options.device
    model = model_class(name).from_pretrained(name, dtype=getattr(torch, options.dtype)).to(device)

    print(f"{name} on {device}, torch {torch.__version__}; relative error of the logits\n")
    print_header("computed in", "dense", "2:4")
    holds = True
    for dtype in (None, FLOAT8):
        sparse = impl.sparsify(copy.deepcopy(model), prune=True, dtype=dtype)
        weights = ((path, getattr(module, "weight", None)) for path, module in sparse.named_modules())
        layers = [path for path, weight in weights if isinstance(weight, impl.SemiStructuredTensor)]
        expected = logits(pruned_twin(model, layers).float(), device)
        results = logits(pruned_twin(model, layers, dtype == FLOAT8), device), in_a_fresh_process(name, sparse, device)
        peer, ours = (((result - expected).norm() / expected.norm()).item() for result in results)
        print_row("float8" if dtype else options.dtype, f"{peer:.2e}", f"{ours:.2e}")
        holds &= ours <= MOST_EXCESS * peer + FLOAT32_NOISE
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
