"""Time opcheck.check_model on a model with Liger's kernels applied, against the stock model. The weights are random.

    python benchmarks/liger_models.py llama

It needs a GPU, transformers and liger-kernel.
"""

import argparse
import copy
import time

import torch
import transformers
from liger_kernel.transformers import monkey_patch

import opcheck


def sizes(layers, hidden, intermediate, heads, key_heads, vocabulary):
    names = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
    return dict(zip(names.split(), (layers, hidden, intermediate, heads, key_heads, vocabulary)))


MODELS = {
    "llama": ("llama", sizes(16, 2048, 8192, 32, 8, 128256) | {"tie_word_embeddings": True}),  # Llama 3.2 1B
    "llama_7b": ("llama", sizes(32, 4096, 11008, 32, 32, 32000)),  # Llama 2 7B
    "qwen3": ("qwen3", sizes(28, 1024, 3072, 16, 8, 151936)),  # Qwen3 0.6B
    "gemma2": ("gemma2", sizes(26, 2304, 9216, 8, 4, 256000)),  # Gemma 2 2B
    "phi3": ("phi3", sizes(8, 3072, 8192, 32, 32, 32064)),  # a quarter of Phi-3 mini
    "mistral": ("mistral", sizes(4, 4096, 14336, 32, 8, 32000)),  # an eighth of Mistral 7B
    "olmo2": ("olmo2", sizes(16, 2048, 8192, 16, 16, 100352)),  # OLMo 2 1B
}


def check(architecture, options, device="cuda", dtype=torch.bfloat16):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **options)
    with torch.device(device):
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()
    model = copy.deepcopy(stock)
    getattr(monkey_patch, f"apply_liger_kernel_to_{architecture}")(model=model)
    tokens = torch.randint(config.vocab_size, (2, 64), device=device)
    start = time.monotonic()
    report = opcheck.check_model(
        model, (), {"input_ids": tokens, "labels": tokens}, reference=stock, raise_exception=False
    )
    print(report)
    print(f"VERDICT {time.monotonic() - start:.1f} s for {stock.num_parameters() / 1e9:.2f} billion parameters")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    check(*MODELS[parser.parse_args().model])
