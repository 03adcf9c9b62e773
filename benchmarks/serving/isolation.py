"""Other makers' programs run in a network namespace that has nothing but loopback. It needs `unshare` and `ip`."""

import os
import socket
import subprocess
import sys

from paced import PacedBackend, paced_engine

_INSIDE = "MONOKERNEL_ISOLATED"


def isolate() -> None:
    """Starts this script again in such a namespace, and returns only there."""
    if _INSIDE not in os.environ:
        paced_engine(PacedBackend(rate=1)).close()  # The tokenizer is downloaded while there is a network.
        command = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else []), sys.executable, *sys.argv]
        os.execvpe(command[0], command, {**os.environ, _INSIDE: "1", "HF_HUB_OFFLINE": "1"})
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("The network namespace has more than loopback, so nothing is run.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
