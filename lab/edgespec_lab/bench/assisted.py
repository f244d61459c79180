"""transformers' assisted generation as a rival, in the benchmark's own process and with no link."""

import time
from dataclasses import replace

import torch
import transformers
from torch import Tensor

from edgespec import Reply
from edgespec_engines.backends.torch.weights import load_module
from edgespec_engines.models.files import Model
from edgespec_engines.tokenizer.folder_tokenizer import FolderTokenizer
from edgespec_protocols.errors import ModelError
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.wire.messages import ChatMessage


class Assisted:
    """Answers prompts with transformers' own speculation, and times them."""

    def __init__(self, target: Model, draft: Model, threads: int) -> None:
        """Both are model folders. Raises `ModelError`."""
        torch.set_num_threads(threads)
        transformers.utils.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        self._tokenizer = FolderTokenizer(target.path)
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        self._target = load_module(target).to(device)
        self._draft = load_module(replace(draft, dtype=target.dtype)).to(device)
        if self._target.config.vocab_size != self._draft.config.vocab_size:
            raise ModelError(
                "The transformers mode needs two vocabularies of one size. Leave it out."
            )

    def ask(self, chat: list[ChatMessage], options: Options) -> Reply:
        sampling = {"do_sample": True, "temperature": options.temperature, "top_k": 0, "top_p": 1.0}
        prompt, timer = (
            torch.tensor([self._tokenizer.encode_chat(chat)], device=self._target.device),
            _Timer(options.seed),
        )
        torch.manual_seed(options.seed)
        self._target.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            assistant_model=self._draft,
            max_new_tokens=options.max_tokens,
            repetition_penalty=1.0,
            streamer=timer,
            **(sampling if options.temperature else {"do_sample": False}),
        )
        pieces = map(self._tokenizer.reply_bytes, timer.reply.token_ids)
        timer.reply.text = b"".join(pieces).decode(errors="replace")
        return timer.reply


class _Timer:
    """A streamer, which transformers hands the prompt and then the tokens of each pass."""

    def __init__(self, seed: int) -> None:
        self.reply = Reply(seed)
        self._started: float | None = None

    def put(self, tokens: Tensor) -> None:
        now, stats = time.perf_counter(), self.reply.stats
        if self._started is None:
            self._started = now
            return
        self.reply.token_ids += tokens.flatten().tolist()
        # Drafts ride along with the prefill. They count as one token, as a first token does.
        stats.reply_tokens += tokens.numel() if stats.verify_passes else 1
        stats.verify_passes += 1
        stats.ttft_s = stats.ttft_s or now - self._started
        stats.decode_s = now - self._started - stats.ttft_s

    def end(self) -> None:
        pass
