"""Constructors of public tensor subclasses. Each imports its own library, so that a repro script needs no other."""

import torch


def _torchao_weight(dense, config, **options):
    from torchao import quantization

    layer = torch.nn.Linear(dense.shape[1], dense.shape[0], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(dense, requires_grad=False)
    quantization.quantize_(layer, getattr(quantization, config)(**options))
    return layer.weight.detach()


def int8_weight_only(dense):
    return _torchao_weight(dense, "Int8WeightOnlyConfig", set_inductor_config=False)


def int8_dynamic(dense):
    return _torchao_weight(dense, "Int8DynamicActivationInt8WeightConfig", set_inductor_config=False)


def float8_weight_only(dense):
    return _torchao_weight(dense, "Float8WeightOnlyConfig", set_inductor_config=False)


def int4_groups(dense):
    from torchao.quantization import IntxUnpackedToInt8Tensor

    return IntxUnpackedToInt8Tensor.from_hp(dense, (1, 8), torch.int4)


def nf4(dense):
    from torchao.quantization import NF4Tensor

    return NF4Tensor.from_tensor(dense, 8, 2)


def int8_training(dense):
    from torchao.prototype.quantized_training import Int8QuantizedTrainingLinearWeight

    return Int8QuantizedTrainingLinearWeight.from_float(dense)


def _quanto_weight(dense, qtype, optimizer):
    from optimum import quanto

    qtype = getattr(quanto, qtype)
    found = getattr(quanto, optimizer)()(dense, qtype, 0)
    return quanto.quantize_weight(dense, qtype, 0, *(found if isinstance(found, tuple) else [found]))


def quanto_int8(dense):
    return _quanto_weight(dense, "qint8", "AbsmaxOptimizer")


def quanto_activation(dense):
    from optimum import quanto

    return quanto.quantize_activation(dense, quanto.qint8, quanto.absmax_scale(dense))


def mask(dense):
    from torchvision import tv_tensors

    return tv_tensors.Mask(dense.clone())


# The constructor, and the options of `opcheck.check_subclass`.
SUBCLASSES = {
    "torchao.Int8Tensor": (int8_weight_only, {}),
    "torchao.Int8Tensor.dynamic": (int8_dynamic, {"ops": ["linear"]}),
    "torchao.Float8Tensor": (float8_weight_only, {}),
    "torchao.IntxUnpackedToInt8Tensor": (int4_groups, {}),
    "torchao.NF4Tensor": (nf4, {"to_dense": lambda w: w.get_original_weight()}),
    "torchao.Int8QuantizedTrainingLinearWeight": (int8_training, {}),
    "quanto.WeightQBytesTensor": (quanto_int8, {}),
    "quanto.ActivationQBytesTensor": (quanto_activation, {}),
    "torchvision.Mask": (mask, {}),
}
