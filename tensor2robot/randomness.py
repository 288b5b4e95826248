"""Stateless randomness: every draw is a function of the run's seed and of where it is made.

A trainer opens `seed_scope(seed, step)`; code inside narrows it with `fold_scope(position)` and
passes `next_seed()` to `tf.random.stateless_*`. Nothing is left to checkpoint, so a resumed run
draws what an unbroken one would.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

__all__ = ["fold_scope", "next_seed", "seed_scope"]

_PRIME = 2**31 - 1


@dataclasses.dataclass
class _Scope:
    seed: Any
    positions: tuple[Any, ...]
    draws: int = 0


class _Current(threading.local):
    scope: _Scope | None = None


_current = _Current()


@contextlib.contextmanager
def seed_scope(seed: Any, *positions: Any) -> Iterator[None]:
    """Keys the draws inside by a seed and by positions such as the step: integers or tensors.

    >>> with seed_scope(7, 100):
    ...     first = next_seed()
    >>> with seed_scope(7, 100):
    ...     bool(tf.reduce_all(next_seed() == first))
    True
    """
    outer, _current.scope = _current.scope, _Scope(seed, positions)
    try:
        yield
    finally:
        _current.scope = outer


def fold_scope(*positions: Any) -> contextlib.AbstractContextManager[None]:
    """Keys the draws inside by the open scope and by more positions, such as a task's index."""
    scope = _current.scope
    if scope is None:
        return contextlib.nullcontext()
    return seed_scope(scope.seed, *scope.positions, *positions)


def saved_scope() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Returns a function that opens a scope keyed as the present one is, from anywhere."""
    scope = _current.scope
    if scope is None:
        return contextlib.nullcontext
    return functools.partial(seed_scope, scope.seed, *scope.positions)


def next_seed() -> tf.Tensor:
    """Returns a new int32[2] seed. Outside any scope it comes from TensorFlow's global state."""
    scope = _current.scope
    if scope is None:
        return tf.random.uniform([2], maxval=_PRIME, dtype=tf.int32)
    scope.draws += 1
    # Two polynomial hashes. Plain arithmetic vectorises over tasks and gives the same seed with
    # and without XLA; the generator that takes the seed does the scrambling.
    state = tf.constant([1, 2], tf.int64)
    for position in (scope.seed, *scope.positions, scope.draws):
        position = position % _PRIME if isinstance(position, int) else position
        state = (state * [1_103_515_245, 742_938_285] + tf.cast(position, tf.int64) + 1) % _PRIME
    return tf.cast(state, tf.int32)


def replica_index() -> Any:
    """This replica's position under a `tf.distribute` strategy, or 0."""
    context = tf.distribute.get_replica_context() if tf.distribute.has_strategy() else None
    return 0 if context is None else context.replica_id_in_sync_group
