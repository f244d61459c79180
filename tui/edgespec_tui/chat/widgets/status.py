"""The strip that says what the models are doing, and how full the context is."""

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.content import Content
from textual.widgets import Static

from edgespec import Stats
from edgespec_tui.output.terminal import printable

_METER_CELLS = 6
_PROGRESS_CELLS = 16
_NEARLY_FULL = 0.85


class Status(Horizontal):
    """One line: the state of the reply on the left, and the context on the right."""

    def compose(self) -> ComposeResult:
        yield Static(id="state")
        yield Static(id="context")

    def show_activity(self, label: str, done: int = 0, total: int = 0) -> None:
        bar = f"{_bar(done / total, _PROGRESS_CELLS)} {done / total:.0%} " if done < total else ""
        self._show("state", Content.assemble(("◌ ", "$text-warning"), bar, printable(label)))

    def show_idle(self, label: str) -> None:
        self._show("state", Content(f"○ {label}"))

    def show_stats(self, stats: Stats, *, is_live: bool) -> None:
        state, colour = _describe(stats)
        figures = []
        if stats.tokens_per_s:
            figures += [f"{stats.tokens_per_s:.1f} tok/s", f"gain {stats.speedup:.1f}x"]
        if stats.verify_passes:
            figures.append(f"RTT {stats.rtt_ms:.0f} ms")
        if num_offered := sum(stats.offered_by_depth):
            figures.append(f"accept {sum(stats.accepted_by_depth) / num_offered:.0%}")
        head = (f"● {state}", colour) if is_live else "○ done"
        self._show("state", Content.assemble(head, *(f"  {figure}" for figure in figures)))

    def show_context(self, num_tokens: int, length: int) -> None:
        share = min(num_tokens / length, 1)
        label = f"context {num_tokens:,}/{length:,}" if self.size.width >= 100 else f"{share:.0%}"
        colour = "$text-error" if share > _NEARLY_FULL else ""
        self._show("context", Content.styled(f"{_bar(share, _METER_CELLS)} {label}", colour))

    def _show(self, name: str, content: Content) -> None:
        widget = self.get_child_by_id(name, Static)
        if not (isinstance(widget.content, Content) and widget.content.is_same(content)):
            # Laying the screen out anew is the costly part.
            is_resized = name == "context" and len(str(widget.content)) != len(content)
            widget.update(content, layout=is_resized)


def _describe(stats: Stats) -> tuple[str, str]:
    if stats.is_reconnecting:
        return "reconnecting", "$text-error"
    if not stats.verify_passes:
        return "reading the prompt" if stats.prompt_tokens else "waiting", "$text-warning"
    if stats.state == "resting":
        return f"plain: {stats.reason}", "$text-warning"
    if stats.state == "retrieving":
        return f"guessing: {stats.reason}", "$text-success"
    return "speculating" if stats.state == "drafting" else "probing", "$text-success"


def _bar(share: float, num_cells: int) -> str:
    num_full = round(share * num_cells)
    return "█" * num_full + "░" * (num_cells - num_full)
