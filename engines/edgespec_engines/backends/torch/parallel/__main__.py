"""A follower that the leader has started.

It exits when its standard input closes. The system closes that however the leader ends.
"""

import logging
import os
import sys
import threading


def main() -> None:
    threading.Thread(target=_exit_with_leader, daemon=True).start()
    logging.disable()  # the log is the leader's, which hears why a follower fails

    from edgespec_engines.backends.torch.parallel.follower import follow

    follow(int(os.environ["WORLD_SIZE"]))


def _exit_with_leader() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    main()
