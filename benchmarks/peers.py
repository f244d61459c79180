"""edgespec beside llama-server at its best settings, and beside an earlier release.

python -m benchmarks.peers LLAMA_CPP EARLIER_CHECKOUT question.jsonl FOLDER [SUITE ...]

Every reply's figures go into FOLDER, and an interrupted run resumes from there.
"""

import json
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks import contenders
from benchmarks.spec_bench import select
from edgespec_engines.loading import locate
from edgespec_engines.machine.cores import num_cores
from edgespec_engines.models.catalog import DEFAULT_DRAFT, DEFAULT_TARGET
from edgespec_engines.models.files import no_progress
from edgespec_engines.tokenizer.folder_tokenizer import FolderTokenizer
from edgespec_lab.bench.summary import interval
from edgespec_lab.prompts import counter, draw, read_prompts

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
NUM_PROMPTS, NUM_SWEEP_PROMPTS = 24, 3  # the third is long, which decides on attention
LINK, NO_LINK = "50", "0"

ATTENTION = ["--flash-attn on", "--flash-attn off"]
DRAFT = "--spec-draft-n-max {} --spec-draft-p-min {}"
NGRAM = "--spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 4"
NGRAMS = ["", f"--spec-type ngram-simple {NGRAM}"]
DRAFTS = [
    *(f"--spec-type draft-simple {DRAFT.format(*one)}" for one in ((3, 0), (3, 0.45), (7, 0.45))),
    f"--spec-type ngram-simple,draft-simple {NGRAM} {DRAFT.format(4, 0.3)}",
]


class Suites:
    """Each returns its contenders by name, with ours first."""

    def __init__(self, llama_cpp, earlier, sweep_prompts, folder):
        self._llama_cpp, self._earlier = llama_cpp, earlier
        self._sweep_prompts, self._folder = sweep_prompts, folder

    def reference(self):
        bf16 = DEFAULT_TARGET, "BF16", LINK
        return {
            "edgespec": contenders.remote(DEFAULT_TARGET, "", LINK, draft_threads=1),
            **self._best_llamas(*bf16, 1, [ATTENTION]),
            **self._best_llamas(*bf16, num_cores(), [ATTENTION, NGRAMS + DRAFTS]),
        }

    def q4(self):
        """Speculation gains llama-server little here, so its best two settings both run."""
        q4 = DEFAULT_TARGET, "Q4_0", NO_LINK, num_cores()
        return {
            "edgespec": contenders.client(dtype="q4"),
            **self._best_llamas(*q4, [ATTENTION, NGRAMS + DRAFTS], count=2),
        }

    def smollm3(self):
        """llama-server takes no draft model with another vocabulary."""
        q4 = SMOLLM3, "Q4_0", NO_LINK, num_cores()
        return {
            "edgespec": contenders.client(model=SMOLLM3, dtype="q4"),
            **self._best_llamas(*q4, [ATTENTION, NGRAMS]),
        }

    def chat(self):
        plain = f"--dtype=q8 --local-draft=none --threads={num_cores()}"
        return {
            "edgespec": contenders.client(),
            "the earlier release": contenders.client(self._earlier),
            "AR": contenders.remote(DEFAULT_TARGET, plain, NO_LINK, draft=None),
        }

    def _best_llamas(self, model, kind, link, threads, choices, count=1):
        """Settle one list of flags after the other, each beside the best of those before."""

        def start(flags):
            return contenders.llama(self._llama_cpp, model, kind, flags, link)

        ranked = [f"--threads {threads}"]
        for number, options in enumerate(choices):
            name = f"sweep-{Path(model).name}-{kind}-{threads}-{number}"
            tries = [f"{ranked[0]} {one}".strip() for one in options]
            runs = race(
                {one: start(one) for one in tries},
                self._sweep_prompts,
                self._folder / f"{name}.json",
            )
            print(name, *(f"  {speed(runs[one]):6.2f} {one}" for one in runs), sep="\n", flush=True)
            ranked = sorted(runs, key=lambda flags: -speed(runs[flags]))
        # A mapped file gets no huge pages, but a sweep has no room for so many copies.
        return {f"llama-server {one}": start(f"{one} --load-mode none") for one in ranked[:count]}


def race(entrants, prompts, path):
    """All answer one prompt before the next, and take turns going first."""
    runs = json.loads(path.read_text()) if path.exists() else {name: [] for name in entrants}
    if (num_done := len(runs[next(iter(entrants))])) < len(prompts):
        with ExitStack() as stack:
            asks = {name: stack.enter_context(one) for name, one in entrants.items()}
            for ask in asks.values():
                ask("Say hello.")  # which pages the weights in
            for number, prompt in enumerate(prompts[num_done:], num_done):
                for name in list(asks)[:: -1 if number % 2 else 1]:
                    runs[name].append(asks[name](prompt.text) | {"group": prompt.group})
                path.write_text(json.dumps(runs))
    return runs


def total(runs, field):
    return sum(run[field] for run in runs)


def speed(runs):
    return (total(runs, "reply_tokens") - len(runs)) / total(runs, "decode_s")


def first_token_s(runs):
    return total(runs, "ttft_s") / len(runs)


def compare(figure, pairs):
    def ratio(some):
        ours, theirs = zip(*some, strict=True)
        return figure(ours) / figure(theirs)

    return "{:.2f}x ({:.2f}-{:.2f})".format(ratio(pairs), *interval(pairs, ratio))


def report(runs):
    ours = next(iter(runs.values()))
    for name, own in runs.items():
        print(f"{name}: {speed(own):.2f} tokens/s, first token after {first_token_s(own):.2f} s")
        if own is ours:
            per_pass = (
                speed(own) * total(own, "decode_s") / (total(own, "verify_passes") - len(own))
            )
            gain = total(own, "plain_s") / total(own, "verify_s")
            print(f"  {per_pass:.2f} tokens a pass, and it estimates its gain at {gain:.2f}x")
            continue
        pairs = list(zip(ours, own, strict=True))
        num_same = sum(one["text"] == other["text"] for one, other in pairs)
        print(f"  ours is {compare(speed, pairs)} as fast, with the same text {num_same} times")
        print(f"  our first token takes {compare(first_token_s, pairs)} as long")
        for group in dict.fromkeys(run["group"] for run in ours):
            print(f"    {group}: {compare(speed, [p for p in pairs if p[0]['group'] == group])}")


def main(llama_cpp, earlier, questions, folder, *names):
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    prompts, count = {}, counter(FolderTokenizer(locate(DEFAULT_DRAFT, no_progress)))
    for name in ("tuning", "report"):
        (path := folder / f"{name}.jsonl").write_text(select(questions, name), encoding="utf-8")
        prompts[name] = read_prompts(path)
    suites = Suites(llama_cpp, earlier, draw(prompts["tuning"], NUM_SWEEP_PROMPTS, count), folder)
    drawn = draw(prompts["report"], NUM_PROMPTS, count)
    for name in names or ("reference", "q4", "smollm3", "chat"):
        report(race(getattr(suites, name)(), drawn, folder / f"{name}.json"))


if __name__ == "__main__":
    main(*sys.argv[1:])
