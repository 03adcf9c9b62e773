"""A process that compiles as `cupy.RawKernel` does, with the NVRTC at `sys.argv[1]`, and needs no GPU or driver.

Each line of its input is a JSON job, and each line of its output the answer. Three things are stood in for: the card's
architecture, loading the result, and the folder of CUDA's headers. CuPy's handling of options is its own.
"""

import ctypes
import io
import json
import os
import sys
from pathlib import Path
from unittest.mock import Mock


def main():
    library = Path(sys.argv[1])
    for path in (*library.parent.glob("libnvrtc-builtins.so.*"), library):
        ctypes.CDLL(str(path))  # CuPy takes an NVRTC that is already loaded.
    os.environ["CUPY_CACHE_IN_MEMORY"] = "1"  # A kernel from its disk cache would come without a report.
    from cuda import pathfinder
    from cupy._core.core import compile_with_cache
    from cupy.cuda import compiler, function, nvrtc

    pathfinder.find_nvidia_header_directory = Mock(return_value=str(library.parent))  # The kernels include none.
    compiler.function = Mock(Module=type("Unloaded", (function.Module,), {"load": Mock()}))
    # CuPy remembers this for each device.
    compiler._get_arch_for_options_for_nvrtc = compiler._get_arch_for_options_for_nvrtc.__wrapped__
    for job in map(json.loads, sys.stdin):
        compiler._get_arch, log = Mock(return_value=job["arch"]), io.StringIO()
        try:
            if job["ptx"]:
                program = nvrtc.createProgram(job["source"], "kernel.cu", [], [])
                nvrtc.compileProgram(program, [*job["options"], "-default-device", f"-arch=compute_{job['arch']}"])
                log.write(nvrtc.getPTX(program).decode())
            else:
                compile_with_cache(job["source"], tuple(job["options"]), prepend_cupy_headers=False, log_stream=log)
            answer = {"compiled": True, "log": log.getvalue()}
        except compiler.CompileException as error:
            answer = {"compiled": False, "log": str(error)}
        print(json.dumps(answer | {"version": nvrtc.getVersion()}), flush=True)


if __name__ == "__main__":
    main()
