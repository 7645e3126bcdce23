"""A conversation in the terminal: a line is a message, and the reply is streamed."""

import importlib
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tokenizers import Tokenizer

from .folder import InputError, has_undecoded_bytes
from .job import Generator
from .streaming import Reply
from .template import ChatTemplate, Message


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def refuse_message(reason: str) -> None:
    """A person can try again, but in a pipe the later replies would no longer match their lines."""
    if not sys.stdin.isatty():
        raise InputError(reason)
    note(f"{reason} It was not sent.")


def typed_lines() -> Iterator[str]:
    """The lines that are not blank, until the input ends or Ctrl-C is pressed at the prompt."""
    sys.stdin.reconfigure(errors="surrogateescape", newline=None)  # type: ignore[union-attr]
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        importlib.import_module("readline")  # gives `input` line editing and a history
        note("Type a message. Ctrl-C ends a reply, and Ctrl-D the chat.")
    while True:
        try:
            line = input("> " if is_terminal else "").removeprefix("\ufeff")
        except (EOFError, KeyboardInterrupt):
            if is_terminal:
                print()
            return
        if has_undecoded_bytes(line):
            refuse_message(f"That message is not {sys.stdin.encoding}.")
        elif line.strip():
            yield line


@dataclass
class Chat:
    generator: Generator
    tokenizer: Tokenizer
    template: ChatTemplate
    system: list[Message]
    end_tokens: Sequence[int]
    stop_strings: Sequence[str]
    new_tokens: int
    capacity: int
    """The most tokens of the conversation and a reply together."""

    def run(self) -> None:
        turns: list[Message] = []
        for line in typed_lines():
            kept, ids = self._fit([*turns, {"role": "user", "content": line}])
            if len(ids) >= self.capacity:
                refuse_message(
                    f"That message takes {len(ids)} tokens with the template, and the context"
                    f" holds {self.capacity}."
                )
                continue
            if dropped := len(turns) + 1 - len(kept):
                note(
                    f"note: the context is full, so the model forgets the {dropped} oldest messages"
                )
            turns = [*kept, {"role": "assistant", "content": self._reply(ids)}]

    def _fit(self, turns: list[Message]) -> tuple[list[Message], list[int]]:
        """Drops the oldest exchanges until there is room for a reply."""
        limit = self.capacity - max(1, min(self.new_tokens, self.capacity // 4))
        while len(ids := self.template.encode(self.system + turns)) > limit and len(turns) > 1:
            turns = turns[2:]
        return turns, ids

    def _reply(self, ids: list[int]) -> str:
        reply = Reply(self.tokenizer, [], self.end_tokens, self.stop_strings, shows_end_token=False)
        limit = min(self.new_tokens, self.capacity - len(ids))
        interrupts: list[int] = []
        earlier_handler = signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
        try:
            for _, token in self.generator.generate(
                prompts=[ids], stops=self.end_tokens, new_tokens=limit, capacity=self.capacity
            ):
                if not interrupts:
                    print(reply.add(token), end="", flush=True)
                if interrupts or reply.has_stopped:
                    self.generator.stop(0)
        finally:
            signal.signal(signal.SIGINT, earlier_handler)
        print(reply.finish(), flush=True)
        if reply.token_count == limit and not reply.has_stopped:
            option = "--new-tokens" if limit == self.new_tokens else "the context"
            note(f"note: the reply was cut at {limit} tokens, by {option}")
        note(f"[{self.generator.speed}]")
        return reply.text
