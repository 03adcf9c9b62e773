"""One port for the API and the playground: assembly, access, health and shutdown."""

from .run import serve
from .settings import ServerSettings

__all__ = ["ServerSettings", "serve"]
