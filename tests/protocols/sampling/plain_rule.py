"""The rule as docs/sampling.md states it, on the whole vocabulary, and rows to try it on."""

import numpy as np

from edgespec_protocols.sampling.mask import TokenMask
from edgespec_protocols.sampling.noise import gumbel, noise_bits, noise_key
from edgespec_protocols.sampling.options import Options

KINDS = ("flat", "level", "peaked", "long tail", "tied", "sparse")
_CHOICES = {
    "temperature": [0, 1e-9, 0.2, 0.7, 1, 1.5, 100],
    "top_k": [1, 5, 40, 1500, 10**6],
    "top_p": [0, 0.3, 0.5, 0.8, 0.9, 0.95, 0.999, 1 - 1e-9],
    "min_p": [1e-9, 0.02, 1],
    "repetition_penalty": [0.5, 1.1, 3],
    "presence_penalty": [-2, 1.5],
    "frequency_penalty": [-1, 0.3],
    "repeat_last_n": [0, 5, 200],
}


def perturb(options, prompt, logits, reply, allowed=None, reach=np.inf):
    """Return `temperature * (score + noise)` of each token, or -inf if it is cut off."""
    size, temperature, scores = len(logits), options.temperature, logits.astype(np.float64)
    for token, bias in (options.logit_bias or {}).items():
        scores[token] += -1e9 if bias == -100 else bias
    window = len(prompt) + len(reply) if options.repeat_last_n is None else options.repeat_last_n
    text, written = ([*one][::-1][:window] for one in ([*prompt, *reply], reply))
    repeated, penalty = np.isin(np.arange(size), text), options.repetition_penalty
    scores[repeated] *= np.where(scores[repeated] > 0, 1 / penalty, penalty)
    counts = np.bincount(np.array(written, int), minlength=size)
    scores -= (counts > 0) * (options.presence_penalty + options.frequency_penalty * counts)
    if allowed is not None:
        scores[~allowed.unpack(size)] = -np.inf
    if temperature == 0:
        return scores
    ranked = np.sort(scores)[::-1]
    kept = ranked[ranked >= ranked[min(options.top_k or size, size) - 1]]
    cutoff = max(kept[-1], ranked[0] - reach)
    if options.top_p < 1:
        mass = np.cumsum(np.exp((kept - kept[0]) / temperature))
        cutoff = max(cutoff, kept[np.searchsorted(mass, options.top_p * mass[-1])])
    if options.min_p:
        cutoff = max(cutoff, ranked[0] + temperature * np.log(options.min_p))
    noise = gumbel(noise_bits(noise_key(options.seed, prompt), len(reply), np.arange(size)))
    return np.where(scores >= cutoff, scores + temperature * noise, -np.inf)


def random_row(rng, kind, size):
    logits = rng.normal(0, {"flat": 0.5, "level": 0}.get(kind, 2), size)
    if kind in ("peaked", "long tail", "tied"):
        top, slope = (24, 4) if kind == "peaked" else (14, rng.uniform(0.8, 2))
        logits[rng.choice(size, 200, replace=False)] = top - slope * np.log(np.arange(1, 201))
    if kind == "sparse":
        logits[1:][rng.random(size - 1) < 0.99] = -np.inf
    return (logits.round() if kind == "tied" else logits).astype(np.float32)


def random_options(rng, tokens, **fixed):
    """Biases are for some of `tokens`."""
    values = {
        name: choices[rng.integers(len(choices))]
        for name, choices in _CHOICES.items()
        if rng.random() < (0.7 if name in ("temperature", "top_p") else 0.25)
    }
    if rng.random() < 0.25:
        biased = rng.choice(tokens, 8).tolist()
        values["logit_bias"] = {one: float(rng.choice([-100, -3, 0.1, 12])) for one in biased}
    return Options(seed=int(rng.integers(2**63)), **values | fixed)


def random_text(rng, tokens):
    return rng.choice(tokens, rng.integers(0, 150)).tolist()


def random_mask(rng, size):
    """It allows token 0, so that something is left."""
    return TokenMask.pack(
        (rng.random(size) < rng.choice([0.002, 0.5, 0.99])) | (np.arange(size) == 0)
    )
