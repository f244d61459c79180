"""What each constant that is marked "Simulated" is worth: the simulator, with it moved both ways.

python -m benchmarks.tuning [NAME ...]
"""

import ast
import inspect
import sys
from itertools import pairwise
from statistics import geometric_mean, mean
from unittest.mock import patch

from edgespec import _tuning as device_tuning
from edgespec_engines.draft import tuning as model_tuning
from edgespec_lab.link.shape import parse_shape
from edgespec_lab.sim.hardware import assumed_drafter, assumed_verifier
from edgespec_lab.sim.speed import speedups
from edgespec_lab.sim.traces import BUILT_IN, read_traces
from edgespec_lab.sim.world import Setup
from edgespec_protocols.draft import tuning as shared_tuning

# Besides the recorded verifier: the milliseconds of a pass, and the link. The last does not pay.
CASES = [(40, "50"), (20, "lte"), (40, "50,up=16"), (40, "50,stall=5"), (20, "500")]


def simulated_constants():
    """Yield the class and the name of each."""
    for module in (device_tuning, model_tuning, shared_tuning):
        for group in ast.parse(inspect.getsource(module)).body[1:]:
            for line, note in pairwise(getattr(group, "body", ())):
                if isinstance(line, ast.Assign) and ast.unparse(note)[1:].startswith("Simulated"):
                    yield getattr(module, group.name), line.targets[0].id


def neighbours(value):
    """Half and double, but for a factor near 1, half and double its distance from 1."""
    origin = 1 if 0.5 < value < 1.5 else 0
    return sorted(type(value)(origin + (value - origin) * factor) for factor in (0.5, 2))


def simulate(traces):
    recorded = Setup(traces.verify_seconds, traces.draft_seconds, parse_shape("50"))
    setups = (
        Setup(assumed_verifier(ms), assumed_drafter(5), parse_shape(link)) for ms, link in CASES
    )
    return [speedups(traces, setup) for setup in (recorded, *setups)]


def compare(results, baselines):
    ratios = [one.edgespec / base.edgespec for one, base in zip(results, baselines, strict=True)]
    work, base_work = (mean(one.draft_share for one in some) for some in (results, baselines))
    return (
        f"speed {geometric_mean(ratios):.3f}x ({min(ratios):.3f}-{max(ratios):.3f}), "
        f"draft model's work {work / base_work:.2f}x"
    )


def main(names):
    traces = read_traces(BUILT_IN)
    baselines = simulate(traces)
    for group, name in simulated_constants():
        usual = getattr(group, name)
        for value in neighbours(usual) if name in names or not names else ():
            with patch.object(group, name, value):
                outcome = compare(simulate(traces), baselines)
            print(f"{group.__name__}.{name}, {usual:g} to {value:g}: {outcome}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
