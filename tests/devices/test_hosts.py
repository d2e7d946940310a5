"""A job on several hosts, with this process standing in for one of them."""

import os
import signal
from unittest import mock

import jax
import numpy as np
import pytest

from jaxemb.devices import hosts
from jaxemb.training.loop import Loop
from tests.tiny import steps_kept, train


def hits_the_disk_cache():
    """Whether a program that was compiled once is then read from the disk."""
    events = []

    def listen(event, **_):
        events.append(event)

    jax.monitoring.register_event_listener(listen)
    for _ in range(2):
        jax.jit(lambda x: 3 * x + 1)(np.ones(7))
    jax.monitoring.unregister_event_listener(listen)
    return "/jax/compilation_cache/cache_hits" in events


@pytest.mark.parametrize(("backend", "is_cached"), [("gpu", False), ("tpu", True)])
def test_gpu_hosts_all_compile_each_program(monkeypatch, backend, is_cached):
    assert hits_the_disk_cache()
    monkeypatch.setattr(hosts, "_Job", mock.Mock)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    with hosts.together():
        assert hits_the_disk_cache() == is_cached
    assert hits_the_disk_cache()


@pytest.mark.parametrize(
    ("handler", "step", "kept"),
    [
        (signal.SIG_DFL, 3, [4, 6]),
        pytest.param(signal.SIG_DFL, 12, [4, 8, 12], marks=pytest.mark.slow),
        pytest.param(signal.SIG_IGN, 3, [4, 8, 12], marks=pytest.mark.slow),
    ],
    ids=["midway", "in the last step", "under nohup"],
)
def test_a_hangup_saves_and_stops(tmp_path, monkeypatch, request, handler, step, kept):
    before, read = signal.signal(signal.SIGHUP, handler), Loop._read
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, before))

    def hang_up_and_read(self, at, *rest):
        if at == step:
            assert signal.getsignal(signal.SIGHUP) != signal.SIG_DFL, "which would end the process"
            os.kill(os.getpid(), signal.SIGHUP)
        return read(self, at, *rest)

    monkeypatch.setattr(Loop, "_read", hang_up_and_read)
    if handler == signal.SIG_IGN:
        train("bert", tmp_path)
    else:
        with pytest.raises(SystemExit, match="129"):
            train("bert", tmp_path)
    assert steps_kept(tmp_path) == kept
    assert signal.getsignal(signal.SIGHUP) == handler
