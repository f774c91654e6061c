"""Which rank this process is, and agreeing with the others without waiting for them.

Importing this does not load torch.
"""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

_PATIENCE_S = 60.0
_QUORUM_S = 3.0
_POLL_S = 0.02
_asked: Counter[str] = Counter()


class Identity(NamedTuple):
    rank: int = 0
    world_size: int = 1
    store: Any = None


def identity() -> Identity:
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return _jax_identity()
    store = dist.distributed_c10d._get_default_store()
    return Identity(dist.get_rank(), dist.get_world_size(), store)


def _jax_identity() -> Identity:
    """Asking JAX itself would start its backends, after which the job could not join a group."""
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if state and state.client and state.num_processes > 1:
        return Identity(state.process_id, state.num_processes, _JaxStore(state.client))
    bridge: Any = sys.modules.get("jax._src.xla_bridge")
    if bridge and bridge.backends_are_initialized():
        # The hosts of a TPU slice know of each other with no server.
        return Identity(bridge.process_index(), bridge.process_count())
    return Identity()


class _JaxStore:
    """The key-value server of JAX's processes, with the methods of torch's."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def add(self, key: str, amount: int) -> int:
        return int(self._client.key_value_increment(key, amount))

    def set(self, key: str, value: str) -> None:
        self._client.key_value_set(key, value)

    def get(self, key: str) -> bytes:
        return str(self._client.key_value_try_get(key)).encode()

    def check(self, keys: list[str]) -> bool:
        try:
            for key in keys:
                self.get(key)
        except RuntimeError:
            return False
        return True


def group_is_expected() -> bool:
    return os.environ.get("WORLD_SIZE", "1") not in ("", "1")


def restarts() -> int:
    """How often torchrun has started this job's workers again."""
    count = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    return int(count) if count.isdecimal() else 0


def agreement(store: Any, topic: str, quorum: int = 1) -> Callable[[Callable[[], str]], str]:
    """A function, for a background thread, that gives every rank the first one's decision.

    The store is the key-value server that the group met at. It is only polled, since a blocking
    read would hold the connection that the job shares. The first rank waits a few seconds for
    `quorum` ranks to ask before it decides.
    """
    _asked[topic] += 1
    key = f"flopsight/{restarts()}/{_asked[topic]}/{topic}"

    def agree(decide: Callable[[], str]) -> str:
        if store is None:
            return decide()
        if store.add(f"{key}/claims", 1) == 1:
            decision = ""
            try:
                _poll(lambda: store.add(f"{key}/claims", 0) >= quorum, _QUORUM_S)
                decision = decide()
            finally:
                store.set(key, decision)
            return decision
        if not _poll(lambda: store.check([key]), _PATIENCE_S):
            raise TimeoutError("the rank that was to name the run never did")
        return store.get(key).decode() or decide()

    return agree


def election(who: Identity, topic: str, is_candidate: bool) -> Callable[[], bool]:
    """A function, for a background thread, that is true on one rank alone.

    That is rank 0 if it is a candidate, else the first candidate to ask, else rank 0 after a short
    wait. Every rank makes the function, and rank 0 and the candidates call it.
    """
    _asked[topic] += 1
    key, store = f"flopsight/{restarts()}/{_asked[topic]}/{topic}", who.store

    def is_chosen() -> bool:
        if who.rank == 0:
            if not is_candidate:
                store.set(f"{key}/open", "")
                _poll(lambda: store.add(f"{key}/claims", 0) > 0, _QUORUM_S)
        elif not _poll(lambda: store.check([f"{key}/open"]), _QUORUM_S):
            return False
        return bool(store.add(f"{key}/claims", 1) == 1)

    return is_chosen


def _poll(has_happened: Callable[[], bool], within_s: float) -> bool:
    deadline = time.monotonic() + within_s
    while not has_happened():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_S)
    return True
