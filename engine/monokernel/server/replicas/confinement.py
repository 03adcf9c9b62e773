"""Keeps Ray from calling outside addresses, and from listening beyond loopback."""

import os
import secrets
from typing import Any
from unittest.mock import patch

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Each of these would open further ports, or use the one that `bind_replica_to_loopback` closes.
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "0",
}


def set_environment(private: bool) -> None:
    """Before Ray is imported, which reads it once."""
    os.environ.update(_SETTINGS)
    if private:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On Linux too, this makes 127.0.0.1 the node's address.
        os.environ["RAY_AUTH_MODE"] = "token"  # Whoever can use Ray's ports can run code, and loopback has other users.
        os.environ["RAY_AUTH_TOKEN"] = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)


def start_private_cluster(gpus: int, **options: Any) -> None:
    import ray
    from ray._private.accelerators import get_all_accelerator_resource_names

    # Ray detects only the accelerators whose count it is not told. For TPUs it would ask Google's metadata server.
    others = dict.fromkeys(get_all_accelerator_resource_names() - {"GPU"}, 0)
    # With the dashboard and the usage statistics both off, their process still starts, and asks three clouds' metadata
    # servers where it is. No option leaves it out.
    with patch("ray._private.node.Node.start_api_server"):
        ray.init("local", num_gpus=gpus, resources=others, include_dashboard=False, **options)


def bind_replica_to_loopback() -> None:
    """After its constructor, a replica opens a gRPC port on every interface, and unpickles what comes. We use none."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, "127.0.0.1:0")
