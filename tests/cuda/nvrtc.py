"""NVRTC with no GPU and no driver, which CuPy's compiler needs."""

import ctypes
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

from monokernel.cuda.source import OPTIONS


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    log: str

    def figure(self, pattern):
        return int(re.search(pattern, self.log)[1])


@cache
def library():
    folders = pytest.importorskip("nvidia", reason="needs the nvidia-cuda-nvrtc package").__path__
    found = sorted(path for folder in folders for path in Path(folder).glob("*/lib/libnvrtc.so.*"))
    if not found:
        pytest.skip("needs the nvidia-cuda-nvrtc package")
    for builtins in found[-1].parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(found[-1]))


def compile_program(program, capability):
    nvrtc, handle = library(), ctypes.c_void_p()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(handle), program.source.encode(), b"kernel.cu", 0, None, None) == 0
    # CuPy adds -ftz to every compilation.
    options = [*OPTIONS, "-ftz=true", "-arch=sm_{}{}".format(*capability), "--ptxas-options=-v"]
    status = nvrtc.nvrtcCompileProgram(
        handle, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options))
    )

    def read(part):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{part}Size")(handle, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{part}")(handle, buffer)
        return buffer.raw

    log = read("ProgramLog").rstrip(b"\0").decode()
    assert status == 0, log
    compiled = Compiled(read("CUBIN"), log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(handle))
    return compiled
