"""Tuning a device's draft model toward the target."""

import shutil
from pathlib import Path

import torch
from torch import Tensor, nn

from edgespec_engines.backends.torch.weights import load_module
from edgespec_engines.models.files import Model
from edgespec_engines.tokenizer.folder_tokenizer import FolderTokenizer
from edgespec_lab.train.answers import Answer, Answers
from edgespec_protocols.errors import ModelError
from edgespec_protocols.vocabulary import first_difference

_KEPT_FILES = ("tokenizer*", "generation_config.json", "chat_template.jinja", "merges.txt")


class Student(nn.Module):
    """The draft model in training. Its loss is how far it strays from the target's answers."""

    def __init__(self, draft: Model, target: Model) -> None:
        """Raises `ModelError`."""
        super().__init__()
        pieces = [FolderTokenizer(one.path).pieces for one in (draft, target)]
        if difference := first_difference(*pieces):
            raise ModelError(
                f"Distilling needs one tokenizer, but {difference}. Choose another --draft."
            )
        self.model = load_module(draft)
        # A small run sees few tokens, and would only spoil the rows of the others.
        for layer in (self.model.get_input_embeddings(), self.model.get_output_embeddings()):
            layer.requires_grad_(False)
        self._folder = draft.path

    def forward(self, answer: Answer) -> Tensor:
        """Return the cross-entropy to the target's likeliest tokens."""
        logprobs = self._score(answer).log_softmax(-1)
        known = answer.top_tokens < logprobs.shape[1]  # the target's output layer may be longer
        chosen = logprobs.gather(1, answer.top_tokens * known)
        return -(chosen * answer.top_probs * known).sum(1).mean()

    @torch.no_grad()
    def agreement(self, answers: Answers) -> float:
        """Return the share of tokens at which its best guess is the target's."""
        on_device = (answers.read(index, self.model.device) for index in range(len(answers)))
        hits = [self._score(one).argmax(-1) == one.top_tokens[:, 0] for one in on_device]
        return float(torch.cat(hits).float().mean())

    def save(self, output: Path) -> None:
        self.model.to(torch.bfloat16).save_pretrained(output)
        for path in (path for pattern in _KEPT_FILES for path in self._folder.glob(pattern)):
            shutil.copyfile(path, output / path.name)

    def _score(self, answer: Answer) -> Tensor:
        tokens = answer.tokens[None, :-1]
        tokens = tokens * (tokens < self.model.config.vocab_size)
        output = self.model(tokens, logits_to_keep=len(answer.top_tokens), use_cache=False)
        logits: Tensor = output.logits[0]
        return logits
