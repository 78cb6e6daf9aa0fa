"""One of several seeds: `upswing resume`, which also saves and stops once the command that started it is gone."""

import os
import signal
import sys
import threading

from upswing.cli import main


def _stop_when_input_ends() -> None:
    """Standard input is a pipe to which nothing is written, so it ends only with its writer."""
    os.read(0, 1)
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_when_input_ends, daemon=True).start()
    raise SystemExit(main(["resume", *sys.argv[1:]]))
