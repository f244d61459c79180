"""The pooling rule: one chance for each guess below a node, from all that its sources say.

A source with a trust of 1 *leads*: the draft model, or on the verifier, the device. It has weighed
every token, so that leaving one out counts against it. Another source raises a token to the mean
of its own log-odds and the lead's, or to its trusted share of its own chance if that is more. It
never lowers one, since the lead has seen all that a weak guess goes by. The lead's other tokens
make room. Where no source leads, the highest chance stands.
"""

import math
from collections.abc import Mapping
from typing import Protocol

Chances = Mapping[int, float]
"""For some tokens, the chance that the target picks each after a node. They sum to at most 1."""

_MIN_CHANCE = 0.004  # the wire's smallest step


class Guesser(Protocol):
    """As much of a `Source` as this rule needs."""

    trust: float


def pool(guesses: Mapping[Guesser, Chances]) -> Chances:
    if len(guesses) == 1:
        return next(iter(guesses.values()))
    leads = (said for source, said in guesses.items() if source.trust == 1 and any(said.values()))
    lead, raised = next(leads, {}), dict[int, float]()
    for source, said in guesses.items():
        for token, chance in said.items() if said is not lead else ():
            led = lead.get(token, 0)
            odds = math.sqrt(_odds(chance) * _odds(led))
            mean = odds / (1 + odds) if lead else chance
            raised[token] = max(raised.get(token, 0), led, mean, source.trust * chance)
    left_before = max(1 - sum(lead.get(token, 0) for token in raised), _MIN_CHANCE)
    scale = min(max(1 - sum(raised.values()), 0) / left_before, 1)
    return {token: scale * chance for token, chance in lead.items()} | raised


def _odds(chance: float) -> float:
    return max(chance, _MIN_CHANCE) / max(1 - chance, _MIN_CHANCE)
