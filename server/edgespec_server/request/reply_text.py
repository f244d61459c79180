"""What a reply's tokens say: its text for the client, and where it stands in its format."""

from edgespec_engines.interface import Tokenizer
from edgespec_protocols.reply.parser import ReplyParser
from edgespec_protocols.sampling.options import Options
from edgespec_server.request.detokenizer import Detokenizer, StopStrings, spell_stops
from edgespec_server.request.lead import encode_marked
from edgespec_server.request.prompt import Prompt
from edgespec_server.request.respelling import Respeller, known_name


class ReplyText:
    """All that it does follows from the tokens so far, so a resumed reply goes on the same."""

    def __init__(
        self, prompt: Prompt, options: Options, tokenizer: Tokenizer, *, reads_format: bool
    ) -> None:
        self._tokenizer, self._format = tokenizer, prompt.reply_format
        markers = self._format.stand_ins if self._format else {}
        stops, for_stops = spell_stops(options.stop, tokenizer.template.tokens, markers)
        self._detokenizer = Detokenizer(
            tokenizer, markers | for_stops, drops_space=prompt.drops_space
        )
        self._stops = StopStrings(stops)
        self._thinking_tokens_left = prompt.max_thinking_tokens
        self._forced: list[int] = []
        self._parser: ReplyParser | None = None
        self._respeller: Respeller | None = None
        if reply_format := self._format:
            tools, allows_text = options.offered_tools, not options.constraints
            if (tools and stops) or prompt.max_thinking_tokens is not None:
                self._parser = ReplyParser(reply_format, tools, allows_text=allows_text)
                self._parser.skip(prompt.lead)
            if not reads_format and known_name(reply_format) is None:
                self._respeller = Respeller(
                    reply_format, tools, prompt.lead, allows_text=allows_text
                )
        hidden = for_stops if reads_format or self._respeller else for_stops | markers
        self._hidden = dict.fromkeys(map(ord, hidden.values()))
        self._close_spent_thinking()

    @property
    def stop_string(self) -> str:
        """The one that has come, if any has."""
        return self._stops.found

    @property
    def forced_token(self) -> int | None:
        """The next token, if thinking has reached its cap and must close."""
        return self._forced[0] if self._forced else None

    def add(self, token: int) -> str:
        """Return the text that a token releases."""
        text, parser = self._detokenizer.add(token), self._parser
        if parser:
            if self._thinking_tokens_left and parser.phase == "thinking":
                self._thinking_tokens_left -= 1
            parser.add(text)
            del self._forced[:1]
            self._close_spent_thinking()
        # Half a tool call is of no use.
        return self._show(self._stops.add(text, may_stop=not (parser and parser.may_be_calling)))

    def flush(self, *, is_cut: bool) -> str:
        """Return what is still held when the reply ends."""
        rest = "" if self.stop_string else self._stops.add(self._detokenizer.flush())
        text = self._show(rest + self._stops.flush())
        return text + (self._respeller.flush(is_cut=is_cut) if self._respeller else "")

    def _show(self, text: str) -> str:
        text = text.translate(self._hidden) if self._hidden else text
        return self._respeller.add(text) if self._respeller else text

    def _close_spent_thinking(self) -> None:
        """It lets a character end first, and goes on from as much of the marker as there is."""
        is_due = self._thinking_tokens_left == 0 and not self._detokenizer.is_within_character
        parser, reply_format = self._parser, self._format
        if is_due and not self._forced and parser and reply_format and parser.phase == "thinking":
            closing, begun = reply_format.thinking.closing, parser.held.lstrip()
            rest = closing.lstrip().removeprefix(begun) if begun else closing
            self._forced = encode_marked(rest, reply_format, self._tokenizer)
