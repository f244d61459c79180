"""Two disjoint sets of Spec-Bench's questions: one to tune on, and one to report on.

python -m benchmarks.spec_bench question.jsonl tuning|report > prompts.jsonl
"""

import json
import sys
from pathlib import Path

REMAINDERS = {"tuning": 0, "report": 2}


def select(questions, name):
    lines = Path(questions).read_text(encoding="utf-8").strip().split("\n")
    kept = (line for line in lines if json.loads(line)["question_id"] % 4 == REMAINDERS[name])
    return "\n".join(kept) + "\n"


if __name__ == "__main__":
    sys.stdout.write(select(*sys.argv[1:]))
