"""One trial: all clients stay busy, each starting its next reply as soon as one ends."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import count

from edgespec_lab.bench.load.records import Recording, Run, Trial
from edgespec_lab.bench.load.replay_device import Drafts, ReplayDevice, honest, lying, silent
from edgespec_lab.bench.load.replay_verifier import ReplayVerifier
from edgespec_lab.link.shape import parse_shape
from edgespec_protocols.wire.messages import Commit
from edgespec_server.verify.calibration import Calibration

_SHORT_REPLY_TOKENS = 64
_MIN_TOKENS_PER_CLIENT = 12


def run(
    target: ReplayVerifier,
    trial: Trial,
    recordings: Sequence[Recording],
    timer: Callable[[], float] = time.perf_counter,
) -> Run:
    """All modes of a round play the same recordings, up to the same number of tokens."""
    target.configure(trial.length, is_scheduled=trial.mode in ("edgespec", "liar", "no-liar"))
    size, calibration = trial.num_clients, Calibration()
    clients = []
    for number in range(size):
        turns = (recordings[i % len(recordings)] for i in count(trial.round * size + number, size))
        clients.append(_Client(target, trial, number, turns, calibration.fork()))
    # A liar is believed at first, so its cost is counted over a whole reply of each client.
    per_client = _SHORT_REPLY_TOKENS if "liar" in trial.mode else _MIN_TOKENS_PER_CLIENT
    num_tokens = max(_SHORT_REPLY_TOKENS, per_client * size)

    def step(now: float) -> float:
        for client in clients:
            client.before_step(now)
        before = timer()
        target.verifier.step()
        now += timer() - before
        for client in clients:
            client.after_step(now)
        return now

    started = now = step(0)  # the first tokens come without drafts in any mode
    for client in clients:
        client.latencies_s, client.num_scored = [], 0
    while sum(len(client.latencies_s) for client in clients) < num_tokens:
        now = step(now)
    for client in clients:
        client.request.cancel()
    target.drain()
    return Run(
        trial,
        seconds=now - started,
        tokens_by_client=[len(client.latencies_s) for client in clients],
        token_latencies_s=[round(one, 5) for client in clients for one in client.latencies_s],
        num_scored=sum(client.num_scored for client in clients),
    )


class _Client:
    """One simulated user, who replays one recording after another."""

    def __init__(
        self,
        target: ReplayVerifier,
        trial: Trial,
        number: int,
        recordings: Iterator[Recording],
        calibration: Calibration,
    ) -> None:
        self._target = target
        self._recordings = recordings
        self._calibration = calibration
        self._drafts: Drafts = honest
        self._rtt_s = parse_shape(target.settings.links[0]).rtt / 1000
        if trial.mode == "ar" or (trial.mode, number) == ("no-liar", 0):
            self._drafts = silent
        elif (trial.mode, number) == ("liar", 0):
            self._drafts, self._rtt_s = lying, 0  # or its lies would always come too late
        self._commits: list[Commit] = []
        self._last_commit_at = 0.0
        self.latencies_s: list[float] = []
        """One per token: its share of the wait for its commit."""
        self.num_scored = 0
        self._begin(now=0)

    def before_step(self, now: float) -> None:
        if self.request.finish_reason:
            self._begin(now)
        self._device.advance(now)

    def after_step(self, now: float) -> None:
        if self._commits:
            commit = self._commits.pop()
            self._device.hear(commit, now)
            self.latencies_s += [(now - self._last_commit_at) / len(commit.tokens)] * len(
                commit.tokens
            )
            self.num_scored += 1 + commit.num_drafted
            self._last_commit_at = now

    def _begin(self, now: float) -> None:
        one = next(self._recordings)
        self.request = self._target.submit(
            one.prompt, one.temperature, self._calibration, one.token_ids, self._commits.append
        )
        self._device = ReplayDevice(self.request, one, self._drafts, self._rtt_s, now)
