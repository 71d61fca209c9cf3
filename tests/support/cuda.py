"""CUDA kernels without a GPU: compiled by NVRTC, or executed on the CPU through a shim.

That needs a few of CuPy's private functions, which the package itself never calls.
"""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest

cupy = pytest.importorskip("cupy")

from cupyx.jit import _compile, _cuda_types  # noqa: E402

ENTRY_POINT_TEMPLATE = """extern "C" void launch(unsigned blocks, unsigned threads, %s) {
    run_grid(blocks, threads, [=] { %s(%s); });
}"""


class Buffer(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("shape", ctypes.c_longlong * 2))


def transpile(kernel, arguments):
    types = [
        _cuda_types.CArray(argument.dtype, argument.ndim, True, True)
        if argument.ndim
        else _cuda_types.Scalar(argument.dtype)
        for argument in arguments
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cupy._core, "_full_mask", lambda: 0xFFFFFFFF)  # it would ask the driver
        attributes = ['extern "C"', "__global__"]
        return _compile.transpile(kernel._func, attributes, kernel._mode, types, _cuda_types.void)


@cache
def _build_shared_library(source):
    header = Path(__file__).with_name("warp_shim.hpp")
    flags = ["-std=c++17", "-O1", "-U_FORTIFY_SOURCE", "-shared", "-fPIC", "-include", header]
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        command = ["g++", *flags, "-x", "c++", "-", "-o", library.name]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(library.name)


def emulate_kernel(kernel):
    """Return a replacement for `kernel` that takes NumPy arrays and runs on the CPU."""

    def launch(grid, block, arguments):
        result = transpile(kernel, arguments)
        code = result.code.replace('#include "cupy/float16.cuh"', "")
        names = [f"argument{index}" for index in range(len(arguments))]
        declarations = [
            f"{'Buffer' if argument.ndim else 'long long'} {name}"
            for argument, name in zip(arguments, names, strict=True)
        ]
        entry = ENTRY_POINT_TEMPLATE % (", ".join(declarations), result.func_name, ", ".join(names))
        values = [
            Buffer(argument.ctypes.data, (*argument.shape, 1)[:2])
            if argument.ndim
            else ctypes.c_longlong(argument)
            for argument in arguments
        ]
        _build_shared_library(f"{code}\n{entry}").launch(grid[0], block[0], *values)

    return launch


def compile_with_nvrtc(kernel, arguments, architecture):
    """Return the machine code that NVRTC generates for `kernel`."""
    result = transpile(kernel, arguments)
    core, nvrtc = cupy._core.core, cupy.cuda.nvrtc
    headers = "".join(f"#include <{name}>\n" for name in core._cupy_header_list)
    program = nvrtc.createProgram(headers + result.code, "kernel.cu", [], [])
    options = [
        *core.add_runtime_include_dirs(
            core.add_cupy_include_dirs(core.assemble_cupy_compiler_options(result.options))
        ),
        "--device-as-default-execution-space",
        f"-arch=sm_{architecture}",
    ]
    try:
        nvrtc.compileProgram(program, options)
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    return nvrtc.getCUBIN(program)
