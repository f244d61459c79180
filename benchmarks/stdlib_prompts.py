"""Prompts about the standard library's functions, from their docstrings. No function comes twice.

python -m benchmarks.stdlib_prompts START STOP > prompts.jsonl
"""

import ast
import json
import random
import re
import sys
import sysconfig
from pathlib import Path

TEMPLATES = (
    "Write a Python function {name}({arguments}) to do this: {summary}",
    "Explain what Python's {module}.{name} is for. Its docstring says: {summary}",
    "Show an example of using {module}.{name} in Python. {summary}",
)


def functions():
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                summary = (ast.get_docstring(node) or "").partition("\n")[0]
                if re.fullmatch(r"[A-Z].{20,70}\.", summary):
                    names = ", ".join(one.arg for one in node.args.args[:4] if one.arg != "self")
                    yield {
                        "module": path.stem,
                        "name": node.name,
                        "arguments": names,
                        "summary": summary,
                    }


if __name__ == "__main__":
    rng, found = random.Random(0), list({one["summary"]: one for one in functions()}.values())
    rng.shuffle(found)
    prompts = [rng.choice(TEMPLATES).format(**one) for one in found]
    for prompt in prompts[int(sys.argv[1]) : int(sys.argv[2])]:
        print(json.dumps({"prompt": prompt, "category": "stdlib"}))
