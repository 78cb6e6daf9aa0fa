"""Finds a Ray cluster, or starts a private one on this machine."""

import functools
import logging
import os
import signal
import site
import socket
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from upswing.base.errors import ConfigError
from upswing.base.imports import require

LOOPBACK = "127.0.0.1"


class Cluster:
    """A connection that trainers share. It ends with the last to `leave`, unless the user's own code made it."""

    current: "Cluster | None" = None

    def __init__(self, address: str | None, cpus: int) -> None:
        self.ray: Any = require("ray", extra="ray", purpose="Collecting with workers")
        self.address, self.is_ours = address, not self.ray.is_initialized()
        self.is_private = self.is_ours and address is None
        self._users: weakref.WeakSet[Any] = weakref.WeakSet()
        if self.is_ours:
            with _own_sigterm():
                self._start(cpus) if address is None else self._connect(address)

    @classmethod
    def join(cls, user: Any, address: str | None, cpus: int) -> "Cluster":
        cluster = cls.current
        if cluster is None or not cluster.ray.is_initialized():
            cls.current = cluster = cls(address, cpus)
        elif cluster.is_ours and address not in (None, cluster.address):
            raise ConfigError(f"Cannot use {address} while a trainer uses another Ray cluster. Close that one first.")
        cluster._users.add(user)
        return cluster

    def leave(self, user: Any) -> None:
        self._users.discard(user)
        if self._users or Cluster.current is not self:
            return
        Cluster.current = None
        if self.is_ours:
            self.ray.shutdown()
            _forget_token()

    def _start(self, cpus: int) -> None:
        """On loopback only, and silent.

        Unless it finds a bootstrap file in its home, Ray asks cloud metadata addresses where it is, even with usage
        statistics off. And unless it is told that it is no cluster, it swaps 127.0.0.1 for an address others can reach.
        """
        from ray._private import ray_constants

        _forget_token()
        home = _scratch_home().name
        quiet = {"HOME": home, "USERPROFILE": home, "PYTHONUSERBASE": site.getuserbase()}
        quiet |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
        try:
            with _environment(quiet):
                options = {"include_dashboard": False, "logging_level": logging.ERROR, "_node_ip_address": LOOPBACK}
                self.ray.init("local", num_cpus=cpus, **options)
        except Exception as error:
            raise ConfigError(f"Ray could not start on this machine: {error} Try again, or --vector async.") from error
        finally:
            ray_constants.ENABLE_RAY_CLUSTER = before

    def _connect(self, address: str) -> None:
        if address == "local":
            raise ConfigError("For a Ray instance on this machine, leave the address out.")
        try:
            if address != "auto":
                # Ray itself would try for minutes.
                place = urlsplit(address if "://" in address else f"//{address}")
                if not (place.hostname and place.port):
                    raise ValueError("it is not HOST:PORT")
                socket.create_connection((place.hostname, place.port), timeout=10).close()
            self.ray.init(address, logging_level=logging.ERROR)
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"Cannot reach a Ray cluster at {address}: {error}. Give the address that `ray start --head` printed."
            ) from None
        except (RuntimeError, self.ray.exceptions.RayError) as error:  # Such as another version, or a missing token.
            raise ConfigError(f"The Ray cluster at {address} cannot be joined: {error}") from None


@functools.cache
def _scratch_home() -> tempfile.TemporaryDirectory[str]:
    """It lasts until this process exits, and so outlives Ray's."""
    home = tempfile.TemporaryDirectory(prefix="upswing-ray-")
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}\n")
    return home


def _forget_token() -> None:
    """Newer Rays keep an access token in their home, and a process remembers the first that it read."""
    with suppress(ImportError, AttributeError):
        from ray._raylet import AuthenticationTokenLoader

        AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def _own_sigterm() -> Iterator[None]:
    """`ray.init` replaces the handler."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
