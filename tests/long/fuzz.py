"""Fuzz the frame decoder and the connection states, guided by coverage. It needs atheris.

pip install --editable ".[fuzz]"
python -m tests.long.fuzz -runs=1000000 -max_len=256
"""

import sys

import atheris

with atheris.instrument_imports(include=["edgespec_protocols", "edgespec_server"]):
    from tests.server.fuzzing import exercise


def run(data):
    exercise(data)


if __name__ == "__main__":
    atheris.Setup(sys.argv, run)
    atheris.Fuzz()
