"""What FedCaffe raises."""

from layers.loading.settings import InputError

__all__ = ["InputError", "RunError"]


class RunError(RuntimeError):
    """A run failed on the way. Its last checkpoint is intact."""
