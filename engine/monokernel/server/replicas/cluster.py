"""Starts or joins a Ray cluster, and deploys the replicas on it."""

import logging
import os
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ...options import Progress
from ..settings import ServerError
from . import confinement
from .worker import Worker

if TYPE_CHECKING:
    from ...runtime.engine import Engine

Handle = Any  # Ray Serve's DeploymentHandle, of a `Worker`.

_CONNECT_SECONDS = 5
_OBJECT_STORE_BYTES = 256 << 20  # Only requests and pieces of answers pass through it. Ray would take 30% of memory.
_QUIET = {"log_level": "CRITICAL", "enable_access_log": False}  # The front and the engines say what happens.
_PLAIN_LOG = {
    "RAY_DEDUP_LOGS": "0",  # It would drop lines of the requests' log that differ only in numbers.
    "RAY_COLOR_PREFIX": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # It would take SIGTERM for a crash, and print the stack.
}
_DEPLOYMENT = {
    "max_ongoing_requests": 1 << 20,  # The engine's queue is the limit, and it refuses where Serve would wait.
    "health_check_period_s": 1,
    "health_check_timeout_s": 10,
    "graceful_shutdown_wait_loop_s": 0.1,
    "graceful_shutdown_timeout_s": 0.1,  # The front has drained by then.
    "logging_config": _QUIET,
}


@dataclass(frozen=True)
class Placement:
    replicas: int
    address: str | None  # Of an existing cluster. None starts a private one.
    count_gpus: Callable[[], int]  # This machine's, for a private cluster.
    gpus_each: int = 1

    def __post_init__(self) -> None:
        if self.address is not None:
            _check_reachable(self.address)
        if find_spec("ray") is None:
            raise ServerError('--replicas needs Ray Serve. In the checkout, run: pip install -e ".[replicas]"')


def _check_reachable(address: str) -> None:
    """Ray would go on trying for minutes."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 1 << 16) or "/" in host:
        raise ServerError(f"--ray-address is {address!r}; give the head node's HOST:PORT, as to `ray start --address`.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise ServerError(f"No Ray cluster answers at {address}: {error}.") from error


@contextmanager
def deployed(
    placement: Placement, name: str, load: "Callable[[Progress], Engine]", aliases: Sequence[str]
) -> Iterator[list[Handle]]:
    """A private cluster dies with the thread that started it.

    Each replica is an application of its own, since a handle can't choose among the replicas of one.
    """
    with ExitStack() as stack:
        _connect(placement)
        import ray
        from ray import serve

        stack.callback(ray.shutdown)
        gpus = int(ray.cluster_resources().get("GPU", 0))
        if 0 < gpus < placement.replicas * placement.gpus_each:
            each = "a GPU" if placement.gpus_each == 1 else f"{placement.gpus_each} GPUs"
            raise ServerError(f"--replicas is {placement.replicas}, but each needs {each}, and Ray has {gpus}.")
        serve.start(proxy_location="Disabled", logging_config=_QUIET)
        names = [f"{name}-{index}" for index in range(placement.replicas)]
        if placement.address is not None:
            _delete(names)  # A front that was killed has left them.
            stack.callback(_leave, names)
        resources = {"num_cpus": 0, "num_gpus": placement.gpus_each if gpus else 0}
        worker = serve.deployment(Worker, ray_actor_options=resources, **_DEPLOYMENT)
        targets = [
            serve.RunTarget(worker.options(name=f"replica-{index}").bind(load, aliases, index), each, None)
            for index, each in enumerate(names)
        ]
        handles = serve.run_many(targets, wait_for_applications_running=False)
        stack.callback(lambda: [handle.shutdown() for handle in handles])
        yield handles


def node_is_alive() -> bool:
    """Without its node, a front hears of no replacement, and would say "loading" for ever."""
    import ray

    ours = ray.get_runtime_context().get_node_id()
    return any(node["Alive"] for node in ray.nodes() if node["NodeID"] == ours)


def _connect(placement: Placement) -> None:
    confinement.set_environment(private=placement.address is None)
    os.environ.update(_PLAIN_LOG)
    import ray
    import ray.serve

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    if placement.address is not None:
        ray.init(placement.address, logging_level=logging.ERROR)
        return
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # app.py runs a checkout that is not installed.
    os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")  # Serve's controller warns of its own calls.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // placement.replicas)))
    os.environ.setdefault("RAY_worker_niceness", "0")  # At Ray's 15, any busy program would starve the engines.
    confinement.start_private_cluster(
        placement.count_gpus(),
        num_cpus=0,  # Ray starts an idle process for each.
        object_store_memory=_OBJECT_STORE_BYTES,
        logging_level=logging.ERROR,
    )


def _delete(names: Sequence[str]) -> None:
    from ray import serve

    for name in serve.status().applications.keys() & names:
        serve.delete(name)


def _leave(names: Sequence[str]) -> None:
    """Serve's options are the cluster's, and ours would leave later applications without HTTP."""
    from ray import serve

    _delete(names)
    status = serve.status()
    if not (status.applications or status.proxies):
        serve.shutdown()
