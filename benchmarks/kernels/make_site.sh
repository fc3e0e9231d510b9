#!/usr/bin/env bash
# Packs the public kernels of every list into site.tgz, for a GPU machine with no network.
# Needs torch in the active environment. Of the packages that load compiled extensions on import, only the Triton
# files are kept, under empty __init__.py files. No kernel or launcher is changed.
set -euo pipefail
site=$(mktemp -d) whole=$(mktemp -d)
install() { python -m pip install --quiet --no-deps --no-compile --target "$@"; }

install "$site" liger-kernel==0.8.7 fla-core==0.6.2 conch-triton-kernels==1.3 sageattention==1.0.6 cut-cross-entropy==25.1.1 \
    accelerated-scan==0.3.1 lion-pytorch==0.2.5 einops torch-optimi==0.3.3 mlstm-kernels==2.0.6
install "$whole" bitsandbytes==0.51.0 torchao==0.18.0 flashinfer-python==0.7.2.post1 setuptools wheel
export FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE MAMBA_SKIP_CUDA_BUILD=TRUE MAMBA_FORCE_BUILD=TRUE
PYTHONPATH=$whole install "$whole" --no-build-isolation flash-attn==2.8.3.post2 mamba-ssm==2.3.2.post1

kept=(flash_attn/ops/triton flash_attn/layers/rotary.py flash_attn/utils mamba_ssm/ops/triton mamba_ssm/utils
    bitsandbytes/backends/triton torchao/kernel/blockwise_quantization.py torchao/prototype/moe_training/ep
    flashinfer/triton)
(cd "$whole" && cp -r --parents "${kept[@]}" "$site")
find "$site"/{flashinfer,torchao} -name __init__.py -delete  # these import the rest of their packages
find "$site"/{flash_attn,mamba_ssm,bitsandbytes,torchao,flashinfer} -type d -exec touch {}/__init__.py \;
cp -r "$whole"/{flash_attn,mamba_ssm,bitsandbytes,torchao,flashinfer_python}-*.dist-info "$site"
tar -czf site.tgz -C "$site" .
rm -rf "$site" "$whole"
