"""The training loop, which any interruption costs a few minutes at most."""

import math
import random
import time
from functools import partial
from pathlib import Path

import torch
from accelerate import Accelerator, PartialState
from torch import nn

from edgespec_engines.models.files import Progress
from edgespec_lab.train.answers import Answers
from edgespec_lab.train.workspace import write
from edgespec_protocols.errors import RequestError

BATCH_ANSWERS = 2
_SAVE_INTERVAL_S = 120
_WARM_UP_SHARE = 0.04


def training_device() -> torch.device:
    """Return the one that `fit` will use."""
    device: torch.device = PartialState().device
    return device


def fit(
    objective: nn.Module,
    answers: Answers,
    folder: Path,
    epochs: int,
    learning_rate: float,
    progress: Progress,
) -> list[float]:
    """Minimise what `objective` gives for an answer. Returns the mean loss of each epoch."""
    accelerator = Accelerator()
    trained = {name: one for name, one in objective.named_parameters() if one.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), betas=(0.9, 0.98), weight_decay=0, fused=True)
    model, optimizer = accelerator.prepare(objective.train(), optimizer)
    path, losses, saved_at = folder / "state.pt", list[float](), time.monotonic()
    if path.exists():
        try:
            state = torch.load(path, accelerator.device, weights_only=True)
        except Exception:  # torch and pickle have many ways to say so
            raise RequestError(f"{path} is damaged. Delete it to train from the start.") from None
        objective.load_state_dict(state["weights"], strict=False)
        optimizer.load_state_dict(state["optimizer"])
        losses = state["losses"]

    batches = [batch for epoch in range(epochs) for batch in _shuffle(len(answers), epoch)]
    per_epoch = len(batches) // epochs
    for step in range(len(losses), len(batches)):
        progress(f"Training, epoch {step // per_epoch + 1} of {epochs}", step, len(batches))
        torch.manual_seed(step)  # so that a resumed run goes on as it would have
        for group in optimizer.param_groups:
            group["lr"] = learning_rate * _schedule(step / len(batches), 1 / len(batches))
        losses.append(0)
        for index in batches[step]:
            loss = model(answers.read(index, accelerator.device)) / len(batches[step])
            accelerator.backward(loss)
            losses[-1] += loss.item()
        if not math.isfinite(accelerator.clip_grad_norm_(trained.values(), 1)):
            raise RequestError(
                f"The training has diverged. Lower --learning-rate, and delete {folder}."
            )
        optimizer.step()
        optimizer.zero_grad()
        if step + 1 == len(batches) or time.monotonic() - saved_at > _SAVE_INTERVAL_S:
            state = {"weights": trained, "optimizer": optimizer.state_dict(), "losses": losses}
            write(path, partial(torch.save, state))
            saved_at = time.monotonic()
    objective.eval()
    return [sum(losses[n * per_epoch :][:per_epoch]) / per_epoch for n in range(epochs)]


def _shuffle(count: int, seed: int) -> list[list[int]]:
    order = random.Random(seed).sample(range(count), count)
    return [order[start : start + BATCH_ANSWERS] for start in range(0, count, BATCH_ANSWERS)]


def _schedule(done: float, step: float) -> float:
    return min((done + step) / _WARM_UP_SHARE, 1) * (1 + math.cos(math.pi * done)) / 2
