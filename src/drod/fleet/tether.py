"""Runs a program until standard input closes, which the system does however our parent ends.

This is a script of its own, and imports nothing of drod's, so that it starts at once and stays small.
"""

import os
import signal
import subprocess
import sys
import threading

_SECONDS_TO_STOP = 3


def main() -> None:
    child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)

    def follow_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        child.terminate()
        try:
            child.wait(_SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            child.kill()

    signal.signal(signal.SIGTERM, lambda *_: child.kill())
    threading.Thread(target=follow_parent, daemon=True).start()
    status = child.wait()
    sys.exit(128 - status if status < 0 else status)


if __name__ == "__main__":
    main()
