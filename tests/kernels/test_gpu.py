"""The row kernel for CUDA. Without a GPU, its source is compiled and run on the CPU."""

import numpy as np
import pytest

from tests.support.cuda import compile_with_nvrtc, cupy, emulate_kernel
from tests.support.reference import assert_scan_matches_reference, make_edge_cases
from tipray.kernels import cpu, gpu, scan_logits

real_kernel = gpu.compile_kernel


@pytest.mark.parametrize("width", [2, 10, 48, 49, 100])
def test_the_cuda_source_run_on_the_cpu_equals_the_reference(width, monkeypatch):
    monkeypatch.setattr(gpu, "compile_kernel", lambda *shape: emulate_kernel(real_kernel(*shape)))
    monkeypatch.setattr(gpu, "MAX_BLOCKS", 3)  # so that each warp takes several rows
    monkeypatch.setattr(cpu, "launch_kernel", gpu.launch_kernel)
    logits, boxes = make_edge_cases(width, seed=width)
    assert_scan_matches_reference(scan_logits(logits, boxes, all_measures=True), logits, boxes)
    logits[0], logits[1, -1] = np.nan, np.inf
    assert scan_logits(logits[:3], boxes).prediction.tolist() == [-1, -1, logits[2].argmax()]


@pytest.mark.parametrize("threads_per_row", [1, gpu.WARP_SIZE])
@pytest.mark.parametrize("architecture", ["80", "90"])
def test_nvrtc_compiles_the_cuda_source(threads_per_row, architecture, monkeypatch):
    launches = []
    monkeypatch.setattr(gpu, "compile_kernel", lambda _: lambda *call: launches.append(call))
    monkeypatch.setattr(cpu, "launch_kernel", gpu.launch_kernel)
    scan_logits(*make_edge_cases(10))
    assert b"scan_rows" in compile_with_nvrtc(
        real_kernel(threads_per_row), launches[0][2], architecture
    )


@pytest.mark.gpu
@pytest.mark.parametrize("width", [2, 10, 48, 49, 1000])
def test_scan_of_a_cuda_tensor_matches_the_reference(width):
    import torch

    logits, boxes = make_edge_cases(width, seed=width)
    on_device = cupy.from_dlpack(torch.from_numpy(logits).cuda())
    assert_scan_matches_reference(scan_logits(on_device, boxes, all_measures=True), logits, boxes)
