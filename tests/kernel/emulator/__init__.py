"""A Runtime that builds the real kernel source with g++ and runs it on the CPU."""

import atexit
import ctypes
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import torch

from monokernel.backends.cuda.probe import Gpu
from monokernel.errors import DeviceLostError
from monokernel.paths import KERNELS
from tests.support.build_cache import cached, contents

HERE = Path(__file__).parent
COMPILER = ["g++", "-std=c++17", "-O1", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-fcf-protection=none"]
# For fibers.cpp, which all builds share. The kernel itself would take longer to optimise than to run.
OPTIMISED = ["-O3", *["-mavx2"] * torch.backends.cpu.get_cpu_capability().startswith("AVX")]
STRUCTS = {"decode": "Launches", "link_test": "LinkTests"}
ENTRY = """
extern "C" [[gnu::visibility("default")]] bool run(const void* arguments, int absent) {{
  const auto kernel = [](const void* arguments) {{ {name}(view<{struct}>(arguments)); }};
  return emulator::{runner}, kernel, arguments);
}}
"""


@cache
def precompiled():
    """The arguments that bring in what every build shares."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    header, fibers = shutil.copy(HERE / "standard.h", folder.name), Path(folder.name, "fibers.o")
    subprocess.run([*COMPILER, "-xc++-header", header], check=True)
    subprocess.run([*COMPILER, *OPTIMISED, "-c", HERE / "fibers.cpp", "-o", fibers], check=True)
    return ["-include", header, fibers]


@cache
def compiler_identity():
    """Its version, target and configuration."""
    return subprocess.run([COMPILER[0], "-v"], capture_output=True, check=True).stderr


def compile_library(source):
    includes = [*precompiled(), f"-I{HERE}", f"-I{KERNELS}"]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "kernel.so")
        subprocess.run([*COMPILER, *includes, "-shared", "-xc++", "-", "-o", output], input=source.encode(), check=True)
        return output.read_bytes()


@cache
def build(program):
    struct = STRUCTS.get(program.name, program.name.title().replace("_", ""))
    runner = f"run_together({program.blocks}, {program.rows}, {program.threads}, {program.shared_bytes}, absent"
    if program.name == "repack":
        runner = f"run_in_order({program.blocks}, {program.threads}"
    source = program.source + ENTRY.format(struct=struct, name=program.name, runner=runner)
    files = contents(HERE, "*.h", "*.cuh", "*.cpp")  # The source has a digest of the kernel's.
    key = (compiler_identity(), COMPILER, OPTIMISED, source, files)
    return cached(key, lambda: compile_library(source))


def load(program):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        library.write_bytes(build(program))
        run = ctypes.CDLL(str(library)).run
    run.restype = ctypes.c_bool
    return run


class EmulatorRuntime:
    """The decode kernel runs in a thread, so its tokens stream and it can be stopped, as on a GPU."""

    device = torch.device("cpu")

    def __init__(self, sms=3, capability=(9, 0), shared_bytes=100_000, watchdog=False, memory_bytes=1 << 34):
        self.gpu = Gpu("CPU emulator", capability, sms, shared_bytes, memory_bytes, watchdog)
        self.absent_block = -1
        self.peer_access = True
        self.launches = 0
        self._thread = ThreadPoolExecutor(1)
        self._running = None

    def compile(self, program):
        run = load(program)

        def launch(arguments):
            self._running = self._thread.submit(run, ctypes.byref(arguments), self.absent_block)
            self.launches += program.cooperative
            if not program.cooperative:
                self._running.result()

        return launch

    def host_memory(self, count, dtype):
        return torch.zeros(count, dtype=dtype)

    def peer_memory(self, size):
        return torch.zeros(size, dtype=torch.uint8)

    def reach(self, other):
        return self.peer_access

    def wait_for(self, others):
        pass

    def active(self):
        return nullcontext()

    def free_bytes(self):
        return self.gpu.memory_bytes

    def idle(self):
        if self._running and not self._running.done():
            return False
        if self._running and not self._running.result():
            raise DeviceLostError("the emulator trapped")
        return True
