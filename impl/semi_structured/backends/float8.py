"""The back end that computes in float8 for a model that does not.

The weight reports the model's dtype, and holds e4m3 values with a scale for each row. Each product rounds its input
in the same way, and gives a result in the model's dtype.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from impl.semi_structured import fallback
from impl.semi_structured.backends import native
from impl.semi_structured.epilogue import Product, Scales, finish
from impl.semi_structured.format import FLOAT8, SCALED_DTYPES, quantize_rows
from impl.semi_structured.hardware import has_product_kernel
from impl.semi_structured.kernels import cpu, launch, quantize


class Float8:
    INNER_TENSORS: tuple[str, ...] = (*native.INNER_TENSORS, "scale")

    def __init__(self, fast_accum: bool) -> None:
        self.fast_accum = fast_accum

    def pack(self, dense: Tensor) -> list[Tensor]:
        _check_dtype(dense.dtype)
        rounded, scale = quantize_rows(dense)
        return [*native.pack(rounded), scale.flatten()]

    def unpack(
        self, packed: Sequence[Tensor], shape: tuple[int, int], dtype: torch.dtype, rows: range, columns: range
    ) -> Tensor:
        *rounded, scale = packed
        # Every e4m3 number is exact in `dtype`, so this rounds once.
        return native.unpack(rounded, shape, FLOAT8, rows, columns).to(dtype).mul_(scale[rows.start : rows.stop, None])

    def to_stored(self, packed: Sequence[Tensor], shape: tuple[int, int], dtype: torch.dtype) -> dict[str, Tensor]:
        *rounded, scale = packed
        return native.to_stored(rounded, shape, FLOAT8) | {"scale": scale}

    def from_stored(self, stored: dict[str, Tensor]) -> list[Tensor]:
        return [*native.from_stored(stored), stored["scale"].clone()]

    def convert(self, packed: Sequence[Tensor], device: torch.device, dtype: torch.dtype) -> list[Tensor] | None:
        _check_dtype(dtype)
        return [tensor.to(device, copy=True) for tensor in packed]

    def check(self, packed: Sequence[Tensor], shape: tuple[int, int], dtype: torch.dtype) -> None:
        *rounded, scale = packed
        _check_dtype(dtype)
        native.check(rounded, shape, FLOAT8)
        if scale.shape != shape[:1] or scale.dtype != torch.float32:
            raise RuntimeError(
                f"a float8 2:4 weight of shape {shape} needs {shape[0]} float32 scales, "
                f"got {scale.dtype} of shape {tuple(scale.shape)}"
            )

    def prepare(self, x_shape: torch.Size, features: int, dtype: torch.dtype, device: torch.device) -> Product | None:
        round_rows = quantize.prepare(x_shape, dtype, device)
        scaled_product = prepare_scaled(x_shape, features, dtype, device, self.fast_accum)

        def product(
            x: Tensor,
            values: Tensor,
            metadata: Tensor,
            scale: Tensor,
            bias: Tensor | None,
            activation: str | None,
            alpha: float,
            **out: Tensor,
        ) -> Tensor:
            rounded, x_scale = round_rows(x)
            return scaled_product(rounded, values, metadata, bias, activation, alpha, (x_scale, scale), **out)

        return product

    def prepare_transposed(
        self, x_shape: torch.Size, features: int, dtype: torch.dtype, device: torch.device
    ) -> Product | None:
        return None


def prepare_scaled(
    x_shape: torch.Size, features: int, out_dtype: torch.dtype, device: torch.device, fast_accum: bool
) -> Product:
    """The product of an e4m3 input and weight, as a function like that of `launch.prepare`."""
    if features and x_shape.numel() and has_product_kernel(device, FLOAT8):
        return launch.prepare(x_shape, features, FLOAT8, device, out_dtype=out_dtype, fast_accum=fast_accum)
    return functools.partial(_scaled_in_float32, features, out_dtype)


def _scaled_in_float32(
    features: int,
    out_dtype: torch.dtype,
    x: Tensor,
    values: Tensor,
    metadata: Tensor,
    bias: Tensor | None,
    activation: str | None,
    alpha: float,
    scales: Scales,
) -> Tensor:
    columns, (x_scale, weight_scale) = x.shape[-1], scales

    def slab_of(rows: range) -> Tensor:
        return native.unpack((values, metadata), (features, columns), FLOAT8, rows, range(columns))

    if features and x.numel() and cpu.can_multiply(x.numel() // columns, FLOAT8, x.device):
        sums = cpu.multiply(x, values, metadata, features)
    else:
        sums = fallback.linear(x.float(), slab_of, features, None, None, 1.0)
    sums.mul_(weight_scale.flatten()).mul_(x_scale.reshape(()) if x_scale.numel() == 1 else x_scale)
    return finish(sums, bias, activation, alpha).to(out_dtype)


def _check_dtype(dtype: torch.dtype) -> None:
    if dtype not in SCALED_DTYPES:
        raise ValueError(
            f"a 2:4 weight that computes in float8 stands in for {', '.join(map(str, SCALED_DTYPES))}, not for {dtype}"
        )
