"""Errors whose message is meant for the user: front ends show it without a traceback."""


class MonokernelError(Exception):
    """The base of every error that monokernel raises on purpose."""


class ModelError(MonokernelError):
    """A model's files are missing, damaged or of a kind that we don't run."""


class UnsupportedError(ModelError):
    """A config is sound, but asks for a family or for maths that we don't implement. transformers may."""


class BackendError(MonokernelError):
    """The backend can't run here, or failed while it decoded."""


class DeviceLostError(BackendError):
    """The GPU context is gone. Only a new process can use the GPU again."""


class BusyError(MonokernelError):
    """The queue is full, or the engine is shutting down."""


class RequestError(MonokernelError, ValueError):
    """A request can't be served as written. `field` names the option at fault, where one is."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextLengthError(RequestError):
    """The prompt leaves no room for an answer."""
