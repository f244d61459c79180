"""`edgespec train`: a drafter for your own pair, from a file of prompts."""

from argparse import Namespace
from collections.abc import Mapping, Sequence

from edgespec_engines.machine.installed import how_to_install, is_installed
from edgespec_protocols.errors import RequestError

if not is_installed("torch"):
    raise RequestError(f"Training needs torch. {how_to_install('torch')}")

import torch
from safetensors import SafetensorError

from edgespec_engines.backends.torch.weights import load_config, load_module
from edgespec_engines.loading import prepare
from edgespec_engines.machine.cores import num_cores
from edgespec_engines.models.catalog import DEFAULT_DRAFT, DEFAULT_TARGET
from edgespec_engines.models.files import Progress
from edgespec_lab.prompts import read_prompts
from edgespec_lab.train import dspark, eagle3, judging
from edgespec_lab.train.answers import Answers, AnswerSettings, collect
from edgespec_lab.train.distill import Student
from edgespec_lab.train.fitting import fit
from edgespec_lab.train.head_trainee import HeadTrainee
from edgespec_lab.train.temperatures import fit_temperatures
from edgespec_lab.train.workspace import Workspace, digest, split
from edgespec_tui.output.progress import show_progress


def main(args: Namespace) -> None:
    try:
        with show_progress("Training a drafter") as progress:
            kinds = {"distill": _distill, "dspark": _dspark, "eagle3": _eagle3}
            lines = kinds[args.kind](_Run(args, progress))
    except (OSError, SafetensorError) as error:
        raise RequestError(
            f"Cannot use {args.output}: {error}. Check its permissions and the disk's free space, "
            "and run again to resume."
        ) from None
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "memory" not in str(error):  # torch's own kind
            raise
        raise RequestError("There is not enough memory. Use shorter prompts and replies.") from None
    print(*lines, sep="\n")


class _Run:
    """The stages that all kinds of training share: getting the target's answers, and fitting."""

    def __init__(self, args: Namespace, progress: Progress) -> None:
        self.args, self.progress, self._threads = args, progress, args.threads or num_cores()
        torch.set_num_threads(self._threads)
        self._prompts, self._num_held_out = split([one.text for one in read_prompts(args.prompts)])
        self.target = prepare(args.model or DEFAULT_TARGET, args.dtype, progress, engine="torch")
        self._workspace = Workspace(args.output)

    def answer(self, layer_ids: Sequence[int]) -> tuple[Answers, Answers]:
        """Return the answers to train on, and those that are held out."""
        prompts, max_tokens, first = self._prompts, self.args.max_tokens, self._num_held_out
        self._settings = {
            "target": self.target.fingerprint,
            "prompts": digest(repr(prompts)),
            "max_tokens": max_tokens,
            "kind": self.args.kind,
        }
        folder = self._workspace.claim("answers", self._settings)
        settings = AnswerSettings(self.target, prompts, max_tokens, layer_ids, self._threads)
        collect(settings, folder, self.progress)
        return Answers(folder, range(first, len(prompts))), Answers(folder, range(first))

    def fit(self, objective: torch.nn.Module, answers: Answers, own: Mapping[str, object]) -> str:
        epochs, rate = self.args.epochs, self.args.learning_rate
        settings = {**self._settings, **own, "epochs": epochs, "learning_rate": rate}
        folder = self._workspace.claim("checkpoint", settings)
        losses = fit(objective, answers, folder, epochs, rate, self.progress)
        self.progress("Measuring on the held-out prompts", 0, 1)
        return f"Loss by epoch: {', '.join(f'{loss:.3f}' for loss in losses)}"


def _distill(run: _Run) -> list[str]:
    draft = prepare(run.args.draft or DEFAULT_DRAFT, "f32", run.progress, engine="torch")
    if run.args.output.resolve() in (draft.path.resolve(), run.target.path.resolve()):
        raise RequestError(
            "The drafter would replace a model that it needs. Choose a new --output."
        )
    student = Student(draft, run.target)
    training, held_out = run.answer(layer_ids=())
    before = student.agreement(held_out)
    losses = run.fit(student, training, {"draft": draft.fingerprint})
    after = student.agreement(held_out)
    student.save(run.args.output)
    return [
        losses,
        f"Top-1 agreement on {len(held_out)} held-out prompts: from {before:.1%} to {after:.1%}",
        f"Use it with: edgespec chat --draft {run.args.output}",
    ]


def _dspark(run: _Run) -> list[str]:
    design = dspark.Design(run.args.layers, run.args.block_size, run.args.markov_rank)
    training, held_out = run.answer(dspark.choose_layers(load_config(run.target).num_hidden_layers))
    trainee = dspark.DSparkTrainee(load_module(run.target), design, training)
    losses = run.fit(trainee, training, design._asdict())
    trainee.calibrate(fit_temperatures(trainee, held_out))
    return [losses, *_save_head(run, trainee, held_out)]


def _eagle3(run: _Run) -> list[str]:
    training, held_out = run.answer(eagle3.choose_layers(load_config(run.target).num_hidden_layers))
    trainee = eagle3.Eagle3Trainee(load_module(run.target), run.args.steps, training)
    losses = run.fit(trainee, training, {"steps": run.args.steps})
    return [losses, *_save_head(run, trainee, held_out)]


def _save_head(run: _Run, trainee: HeadTrainee, held_out: Answers) -> list[str]:
    """Returns how good it is, and how to use it."""
    args = run.args
    trainee.save(args.output)
    rates = judging.tokens_per_pass(trainee, held_out)
    return [
        f"Tokens per pass on held-out prompts, at {judging.NUM_NODES} nodes: "
        f"{rates['tree']:.2f} as a tree, {rates['chain']:.2f} as a chain",
        f"Use it with: edgespec serve {args.model or DEFAULT_TARGET} --local-draft {args.output}",
    ]
