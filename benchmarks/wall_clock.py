"""Wall time of a call as its caller feels it: the host's work and the device's, whichever is slower."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

ROUNDS = 5
ROUND_SECONDS = 0.02


def microseconds(call: Callable[[], object], device: torch.device) -> float:
    """The median over several rounds of back-to-back calls, after a warm-up."""

    def seconds_each(calls: int) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / calls

    call()
    calls = max(1, int(ROUND_SECONDS / seconds_each(1)))
    return 1e6 * statistics.median(seconds_each(calls) for _ in range(ROUNDS))


def chosen_device(description: str | None) -> torch.device:
    """Reads the command line, and prints what the figures will have been measured on."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", type=torch.device)
    device = parser.parse_args().device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} thread(s)"
    print(f"{name}, torch {torch.__version__}; microseconds a call\n")
    return device


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def print_header(*names: str) -> None:
    print_row(*names)
    print_row(*["---:"] * len(names))
