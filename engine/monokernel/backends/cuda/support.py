"""Which of a model's features the kernel has."""

from ...model.features import Feature, features
from ...model.spec import ModelSpec

_RUNS: frozenset[Feature] = frozenset()


def lacks(spec: ModelSpec) -> list[str]:
    """In words, what the kernel would need to run this model."""
    return [feature for feature in features(spec) if feature not in _RUNS]
