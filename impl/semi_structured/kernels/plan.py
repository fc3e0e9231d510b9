"""Chooses a kernel variant and its grid from the shape of a product."""

from typing import NamedTuple

import torch

from impl.cuda import DeviceInfo
from impl.semi_structured.kernels.variants import Mma, Wgmma


class Plan(NamedTuple):
    variant: Mma | Wgmma
    pair: int = 1
    split: int = 1
    tuning: tuple = ()


def choose(rows: int, features: int, columns: int, dtype: torch.dtype, device: DeviceInfo) -> Plan:
    return Plan(Mma(2, 16, 1, 1, 4, 4), tuning=(0, 0))
