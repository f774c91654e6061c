"""The thread that learns when JAX's devices finish, on stand-in arrays."""

import time

import pytest

pytest.importorskip("jax")

from flopsight.meter.jax import device_clock

DEVICE_S = 0.05


class DonatedArray:
    def block_until_ready(self):
        raise RuntimeError("Array has been deleted")


class RunningArray:
    size = 1

    def is_ready(self):
        return False

    def block_until_ready(self):
        time.sleep(DEVICE_S)


def test_a_call_has_not_ended_just_because_the_next_is_being_dispatched(monkeypatch):
    looks = iter([[], [], [RunningArray()]])
    monkeypatch.setattr(device_clock, "newest_arrays", lambda: next(looks))
    clock = device_clock.DeviceClock()
    before = clock.now()
    clock.follow(DonatedArray())
    after = clock.now()
    clock.wait()
    clock.close()
    assert before.event.elapsed_time(after.event) >= 1000 * DEVICE_S
