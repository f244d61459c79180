"""The pooling rule: one chance for each guess below a node, from all that its sources say.

A source with a trust of 1 *leads*: the draft model, or on the verifier, the device. Another source
raises a token to the mean of its own log-odds and the lead's, or to its trusted share of its own
chance if that is more. Of what the lead has left to no token, it may claim its part too, so a lead
that says little takes little away. It never lowers a token, since the lead has seen all that a weak
guess goes by. The lead's other tokens make room. Where no source leads, the highest chance stands.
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
    unclaimed = max(1 - sum(lead.values()), 0)
    for source, said in guesses.items():
        for token, chance in said.items() if said is not lead else ():
            if led := lead.get(token, 0):
                least = max(led, source.trust * chance)
            else:
                least = max(unclaimed, source.trust) * chance
            odds = math.sqrt(_odds(chance) * _odds(led)) if lead else 0
            raised[token] = max(raised.get(token, 0), least, odds / (1 + odds))
    kept = sum(chance for token, chance in lead.items() if token not in raised)
    scale = min(max(1 - sum(raised.values()), 0) / max(kept, _MIN_CHANCE), 1)
    return {token: scale * chance for token, chance in lead.items()} | raised


def _odds(chance: float) -> float:
    return max(chance, _MIN_CHANCE) / max(1 - chance, _MIN_CHANCE)
