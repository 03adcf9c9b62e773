"""Compiles through CuPy's own compiler, with the oldest or the newest NVRTC that `make` installs, and with no GPU."""

import atexit
import json
import os
import subprocess
import sys
import sysconfig
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from threading import get_ident

import pytest

from monokernel.paths import KERNELS
from tests.support.build_cache import cached

OLDEST, NEWEST = 12, 13
_COMPILER = Path(__file__).with_name("cupy_compiler.py")
# Where `make install` puts requirements-compilers.txt, and where a GPU's environment has its own.
_FOLDERS = [os.path.join(sys.prefix, "compilers"), sysconfig.get_path("purelib")]


def compile_program(program, capability, major=NEWEST, ptx=False):
    """Returns the compiler's report, or the PTX."""
    options = [*program.options, "--ptxas-options=-v"]
    job = {"source": program.source, "arch": "{}{}".format(*capability), "ptx": ptx}
    tools = [path.stat().st_size for path in _tools(major)], _COMPILER.read_bytes()
    key = (tools, job, [option.replace(str(KERNELS), "") for option in options])
    return cached(key, lambda: _compile(job | {"options": options}, major).encode()).decode()


@cache
def _tools(major):
    """NVRTC's library and CuPy's compiler."""
    libraries = [path for folder in _FOLDERS for path in Path(folder).glob(f"nvidia/*/lib/libnvrtc.so.{major}")]
    if not libraries or not (cupy := PathFinder.find_spec("cupy", _FOLDERS)):
        pytest.skip(f"needs CuPy and NVRTC {major}, which `make install` provides")
    return libraries[0], Path(cupy.origin).parent / "cuda" / "compiler.py"


@cache
def _process(major, thread):
    """A process can hold only one NVRTC."""
    command, pipe = [sys.executable, "-P", _COMPILER, _tools(major)[0]], subprocess.PIPE
    process = subprocess.Popen(
        command, stdin=pipe, stdout=pipe, text=True, env=os.environ | {"PYTHONPATH": _FOLDERS[0]}
    )
    atexit.register(process.communicate)
    return process


def _compile(job, major):
    process = _process(major, get_ident())
    print(json.dumps(job), file=process.stdin, flush=True)
    answer = json.loads(process.stdout.readline())
    assert answer["version"][0] == major
    assert answer["compiled"], answer["log"]
    return answer["log"]
