"""CUDA sources without a GPU: compiled by NVRTC, and run on the host through shim.h."""

import ctypes
import os
import shlex
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

import numpy as np

from dali_pipes.kernels import cuda

ENTRY = """
#include "{shim}"
#include "{source}"
extern "C" void launch(unsigned x, unsigned y, unsigned z, unsigned threads, void** arguments) {{
  run_grid({kernel}, {{x, y, z}}, threads, arguments);
}}
"""


@cache
def build(source_path, kernel_name):
    """Return `run(grid, threads, arguments)`, whose arguments are NumPy scalars, as CuPy's are.

    DALI_PIPES_HOST_FLAGS adds compiler flags, such as those of a sanitizer.
    """
    shim = Path(__file__).with_name("shim.h")
    text = ENTRY.format(shim=shim, source=Path(source_path).resolve(), kernel=kernel_name)
    flags = "-std=c++20 -O1 -fno-strict-aliasing -shared -fPIC -fno-gnu-unique -x c++ - "
    flags += os.environ.get("DALI_PIPES_HOST_FLAGS", "")
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/kernel.so"
        subprocess.run(["g++", *shlex.split(flags), "-o", library], input=text.encode(), check=True)
        launch = ctypes.CDLL(library).launch
    one_at_a_time = threading.Lock()

    def run(grid, threads, arguments):
        values = [np.array(each) for each in arguments]
        pointers = (ctypes.c_void_p * len(values))(*(each.ctypes.data for each in values))
        with one_at_a_time:
            launch(*(*grid, 1, 1)[:3], threads, pointers)

    return run


def nvrtc(source_path, arch):
    """Compile with the NVRTC that CuPy uses. Return the PTX, and the assembler's report."""
    from cupy.cuda import nvrtc as library

    program = library.createProgram(Path(source_path).read_text(), Path(source_path).name, [], [])
    try:
        library.compileProgram(program, [*cuda.OPTIONS, f"-arch=sm_{arch}", "--ptxas-options=-v"])
        return library.getPTX(program).decode(), library.getProgramLog(program)
    except library.NVRTCError as error:
        raise AssertionError(library.getProgramLog(program)) from error
    finally:
        library.destroyProgram(program)
