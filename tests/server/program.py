"""A server process for the lifecycle tests: `python -m tests.server.program LOADER`."""

import itertools
import sys
import threading

from monokernel.errors import DeviceLostError, ModelError, MonokernelError
from monokernel.server import ServerSettings, serve


def scripted(progress):
    """Counts at 200 tokens/s. With seed 13, loses the device after 100 tokens."""
    from tests.support.scripted import ScriptedBackend, scripted_engine

    def script(job):
        if job.sampling.seed == 13:
            return [ord("a")] * 100 + [DeviceLostError("The GPU is gone")]
        return itertools.repeat(ord("a"))

    return scripted_engine(ScriptedBackend(script, rate=200))


def endless(progress):
    progress("Downloading", 1, 2)
    threading.Event().wait()


def broken(progress):
    raise ModelError("config.json is missing")


if __name__ == "__main__":
    try:
        serve(ServerSettings(port=0), globals()[sys.argv[1]])
    except MonokernelError as error:
        sys.exit(str(error))
