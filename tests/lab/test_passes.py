import re

from edgespec_lab import passes
from edgespec_lab.random_model import LLAMA_8B, write_random_model
from tests.harness import spy_on

SMALL = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}


def test_the_pass_benchmark_runs_on_a_random_model(tmp_path):
    write_random_model(tmp_path, LLAMA_8B | SMALL | {"num_attention_heads": 8}, "cpu")
    engine = passes.load(passes.prepare(str(tmp_path), engine="torch"), passes._CAPACITY, 1)
    other = passes.load(passes.prepare(str(tmp_path), "q8", engine="torch"), passes._CAPACITY, 1)
    lines = list(passes.compare({"a": engine, "b": other}, num_rounds=2))
    assert re.fullmatch(r" 16 tokens: a \S+ ms, b \S+ ms: \S+x \(\S+\)", lines[-1])

    inputs = spy_on(engine)
    assert list(passes.overheads(engine, num_steps=2))[1].startswith("1 x 32 nodes")
    assert {len(seq_input.nodes) for seq_input in inputs} >= {8, 32, 64}
