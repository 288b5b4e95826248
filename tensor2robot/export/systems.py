"""Linear systems that `adapt` hands to a runtime with no solver of its own. Needs NumPy alone."""

from collections.abc import Iterable, Mapping

import numpy as np

from tensor2robot.errors import NonFiniteError
from tensor2robot.export.manifest import STATE, SYSTEM


def unknowns(keys: Iterable[str]) -> dict[str, str]:
    """Maps the key of each state entry that solves a system to the prefix of that system."""
    systems = {key.rpartition("/")[0] for key in keys if key.startswith(SYSTEM)}
    return {STATE + system.removeprefix(SYSTEM): system for system in systems}


def solved(adapted: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The outputs of `adapt`, with each system replaced by the state entry that solves it."""
    result = {key: value for key, value in adapted.items() if not key.startswith(SYSTEM)}
    for key, system in unknowns(adapted).items():
        matrix, rhs = adapted[f"{system}/matrix"], adapted[f"{system}/rhs"]
        try:
            result[key] = np.linalg.solve(matrix, rhs.astype(np.float64)).astype(rhs.dtype)
        except np.linalg.LinAlgError as error:
            raise NonFiniteError(
                f"Adapting has no solution for {key!r} ({error}). Check the demonstrations and "
                "their units."
            ) from error
    return result
