"""Runs on_ray.py in a network namespace that has nothing but loopback, so that Ray can reach nothing."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


def test_two_replicas_on_ray(tiny_model):
    if find_spec("ray") is None:
        pytest.skip("needs the extra `replicas`")
    if sys.platform != "linux":
        pytest.skip("needs Linux's network namespaces")
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    isolated = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    trial = subprocess.run(["env", *isolated, "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"can't make a network namespace: {trial.stderr.strip()}")
    command = [sys.executable, "-m", "pytest", "-xq", "-p", "no:cacheprovider", Path(__file__).with_name("on_ray.py")]
    environment = {**os.environ, "MONOKERNEL_TINY_MODEL": str(tiny_model)}
    done = subprocess.run([*isolated, *command], env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
