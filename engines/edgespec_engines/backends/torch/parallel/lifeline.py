"""The ranks live and end together.

A rank has only a part of the model, and cannot be replaced while the others run. So if one is lost,
each process exits at once. To clients that is a crash, and their replies resume elsewhere.
"""

import logging
import os
import signal
import subprocess
import threading
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist

logger = logging.getLogger(__name__)

_BEAT_S = 0.25
# An ended process closes its sockets, and is missed at the next beat. This is for a machine that is
# cut off, and allows for a read from a slow disk, which keeps all of a process's threads waiting.
_SILENCE = timedelta(seconds=60)
_BEAT_BYTES = 1024
_STOP = "stop"
_ending = threading.Lock()


def end_process(cause: str) -> NoReturn:
    """An orderly exit would wait for a pass that can never finish."""
    with _ending:  # several threads may notice, and the first knows best
        logger.critical("%s. Exiting, with all ranks", cause.rstrip("."))
        os._exit(1)


def watch_follower(rank: int, process: "subprocess.Popen[bytes]") -> None:
    """For one that the leader has started. This also covers the time before it has joined."""

    def wait() -> None:
        if (status := process.wait()) < 0:
            end_process(f"Rank {rank} was ended by a signal ({signal.strsignal(-status)})")
        elif status:
            end_process(f"Rank {rank} has exited with status {status}")

    threading.Thread(target=wait, name=f"rank {rank}", daemon=True).start()


class Lifeline:
    """A thread on which the leader and each follower exchange a few words, whatever else they do.

    Usually they have none. The leader may say that all are to exit. A follower may ask for that,
    or say why it cannot go on.
    """

    def __init__(self) -> None:
        self._group = dist.new_group(backend="gloo", timeout=_SILENCE)
        self._is_leader = dist.get_rank() == 0
        self._is_stopping = threading.Event()
        self._failure = ""
        beat = self._lead if self._is_leader else self._follow
        self._thread = threading.Thread(target=beat, name="lifeline", daemon=True)
        self._thread.start()

    def ask_to_stop(self) -> None:
        """On a follower: pass a SIGTERM on to the leader, which drains first."""
        self._is_stopping.set()

    def dismiss_followers(self) -> None:
        """On the leader: have them exit with status 0."""
        self._is_stopping.set()
        self._thread.join()

    def await_losses(self) -> None:
        """Call this before reporting an error, which may only come of a lost rank."""
        self._thread.join(3 * _BEAT_S)

    def fail(self, cause: str) -> NoReturn:
        """End all ranks, with the cause in the leader's log."""
        failure = f"Rank {dist.get_rank()} has failed: {cause}"
        self.await_losses()
        if not self._is_leader:
            self._failure = failure
            self._thread.join()  # it ends the process, once the leader has gone
        end_process(failure)

    def _lead(self) -> None:
        is_last = has_signalled = False
        while not is_last:
            is_last = self._is_stopping.wait(_BEAT_S)
            for rank in range(1, dist.get_world_size()):
                try:
                    self._send(_STOP if is_last else "", rank)
                    answer = self._receive(rank)
                except RuntimeError:
                    end_process(f"Rank {rank} has ended, or cannot be reached")
                if answer not in ("", _STOP) and not is_last:
                    end_process(answer)
                if answer and not (has_signalled or is_last):
                    has_signalled = True
                    os.kill(os.getpid(), signal.SIGTERM)

    def _follow(self) -> None:
        while True:
            try:
                words = self._receive(0)
                self._send(self._failure or (_STOP if self._is_stopping.is_set() else ""), 0)
            except RuntimeError:
                end_process(self._failure or "Rank 0 has ended, or cannot be reached")
            if words == _STOP:
                os._exit(0)  # nothing needs saving, and it may be in the middle of loading

    def _send(self, words: str, rank: int) -> None:
        data = bytearray(words.encode(errors="replace")[:_BEAT_BYTES].ljust(_BEAT_BYTES))
        dist.send(torch.frombuffer(data, dtype=torch.uint8), rank, self._group)

    def _receive(self, rank: int) -> str:
        data = bytearray(_BEAT_BYTES)
        dist.recv(torch.frombuffer(data, dtype=torch.uint8), rank, self._group)
        return data.decode(errors="replace").rstrip()
