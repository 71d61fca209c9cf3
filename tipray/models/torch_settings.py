"""The global settings of torch that inference depends on."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch

from tipray.core.errors import summarize_error
from tipray.core.logging import get_logger

logger = get_logger(__name__)


@cache
def count_usable_gpus() -> int:
    """Return the number of GPUs that CUDA can initialise, and log why where that is none.

    ``device_count`` alone asks NVML, which also counts GPUs whose driver is too old for torch.
    """
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        gpu_count = torch.cuda.device_count()
        if torch.cuda.is_available():
            return gpu_count
    if gpu_count or caught_warnings:
        reason = caught_warnings[-1].message if caught_warnings else "the driver may be too old"
        logger.warning(
            "Running on the CPU, because torch %s cannot use this machine's GPU: %s",
            torch.__version__,
            summarize_error(RuntimeError(reason)),
        )
    return 0


@contextmanager
def use_exact_float32() -> Iterator[None]:
    """Disable TF32, reduced-precision products and autotuning, then restore the caller's."""
    cuda, cudnn, onednn = torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn
    operations = (cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv, onednn.rnn)  # type: ignore[attr-defined]
    settings = [(operation, "fp32_precision", "ieee") for operation in operations]
    with ExitStack() as stack:
        for owner, name, value in (*settings, (cudnn, "benchmark", False)):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


@contextmanager
def use_thread_count(thread_count: int) -> Iterator[None]:
    """Run torch's CPU operations on `thread_count` threads."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def get_fast_dtype(device: str) -> torch.dtype:
    """Return the type of ``precision="auto"``. A CPU accelerates float32 by Winograd's method."""
    if device == "cuda":
        return torch.float16
    return torch.bfloat16 if has_native_bfloat16() else torch.float32


def has_native_bfloat16() -> bool:
    """Return whether this CPU multiplies bfloat16 in hardware."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))
