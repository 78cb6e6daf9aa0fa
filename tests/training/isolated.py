"""Runs Python where Ray can reach nothing: `python tests/training/isolated.py ARGUMENTS...`. Linux only.

The process gets a network of its own with only loopback, and a scratch home whose bootstrap file keeps Ray from
asking cloud metadata addresses where it is.
"""

import fcntl
import os
import site
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

UNSHARE = ["unshare", "-n"] if os.geteuid() == 0 else ["unshare", "-n", "--map-root-user"]
SET_INTERFACE_FLAGS, UP = 0x8914, 1


def is_possible():
    try:
        return subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def is_inside():
    return "UPSWING_ISOLATED" in os.environ


def run_inside(arguments):
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sh14x", b"lo", UP))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        quiet = {"HOME": home, "RAY_TMPDIR": home, "PYTHONUSERBASE": site.getuserbase(), "UPSWING_ISOLATED": "1"}
        quiet |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        # On a busy machine, workers are slow to start, the more so at the lower priority that Ray gives them.
        quiet |= {"RAY_worker_niceness": "0", "RAY_worker_register_timeout_seconds": "300"}
        return subprocess.run([sys.executable, *arguments], env=os.environ | quiet).returncode


if __name__ == "__main__":
    if sys.argv[1] == "--inside":
        sys.exit(run_inside(sys.argv[2:]))
    os.execvp(UNSHARE[0], [*UNSHARE, sys.executable, __file__, "--inside", *sys.argv[1:]])
