"""Starts a private Ray cluster, or joins one, for the length of a job."""

import logging
import os
import secrets
import socket
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from d3_decide.errors import D3Error, RequestError, missing_extra
from d3_decide.messages import warn
from d3_decide.runtime.machine import default_threads

_CONNECT_SECONDS = 10
_OBJECT_STORE_BYTES = 512 << 20  # Ray's default is 30% of the memory, which the engines need
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
# Ray reads these as it is imported. Under `uv run`, it would otherwise copy the current folder to the cluster.
_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0", "RAY_BACKEND_LOG_LEVEL": "fatal"}


@contextmanager
def cluster(address: str) -> Iterator[None]:
    if not all(map(find_spec, ("ray", "pyarrow", "pandas"))):
        raise missing_extra("ray", "--ray")
    environment = dict(_ENVIRONMENT)
    if address == "local":
        # Despite its name, the first holds on Linux too: Ray takes the loopback address and looks for no other.
        environment |= {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
    else:
        _require_listener(address)
    with patch.dict(os.environ, environment), ExitStack() as stack:
        import ray

        if ray.is_initialized():
            raise D3Error("this process is already connected to a Ray cluster")
        warnings.filterwarnings("ignore", message="`ray_remote_args` is deprecated")
        stack.enter_context(patch("ray._private.worker.print_worker_logs", _report))
        stack.callback(ray.shutdown)
        try:
            if address == "local":
                _start()
            else:
                ray.init(address, **_QUIET)
        except Exception as error:  # Ray's errors share no narrower base
            raise D3Error(f"cannot use the Ray cluster {address!r}: {error}") from error
        yield


def _report(notice: dict[str, Any], *_: object) -> None:
    """Ray prints notices, such as of a worker's death, to stdout, where they would land among the results."""
    for line in notice["lines"]:
        warn(f"Ray: {line}")


def _start() -> None:
    import ray
    from ray._private import node, ray_constants

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise D3Error("Ray was imported before the job began, so a local cluster would be open to the network")
    # With the dashboard and statistics off, Ray's API server still asks cloud metadata services where it runs, and
    # no setting stops it. Jobs do not need it. A Ray without this method raises here, before anything starts.
    with patch.object(node.Node, "start_api_server"):
        ray.init(
            "local",
            num_cpus=default_threads(),
            resources={"TPU": 0},  # finding one also leads to a metadata service
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            **_QUIET,
        )


def _require_listener(address: str) -> None:
    """Ray itself retries a dead address for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or parts.netloc != address:
        raise RequestError(f"--ray takes local, or the HOST:PORT of a cluster's head, not {address!r}")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise D3Error(f"no Ray cluster answers at {address!r}: {error}") from error
