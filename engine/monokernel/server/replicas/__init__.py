"""Several engines on Ray Serve, behind one front. Ray is imported only once they start."""

from .cluster import Placement
from .front import serve_replicas

__all__ = ["Placement", "serve_replicas"]
