"""Turns JSON Lines of texts or chats into the examples that the C++ program trains on."""

import json
import os.path
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from .folder import InputError, has_undecoded_bytes, read_text
from .template import ChatTemplate, Message
from .tokenizer import end_id, stop_ids

FORM = 'each line must be {"text": "..."} or {"messages": [{"role": "...", "content": "..."}, ...]}'
ROLES = ["system", "user", "assistant", "tool"]


@dataclass
class Example:
    path: Path
    line: int
    text: str = ""
    messages: Sequence[Message] = ()

    def refuse(self, problem: str) -> InputError:
        return InputError(f"{self.path}:{self.line}: {problem}")

    def texts(self) -> list[str]:
        return [self.text, *(message["content"] for message in self.messages)]


def check_message(message: Any, number: int, example: Example) -> None:
    if not isinstance(message, dict) or not isinstance(message.get("content"), str):
        raise example.refuse(f"message {number} needs a `role`, and a string as its `content`")
    if message.get("role") not in ROLES:
        role = json.dumps(message.get("role"))
        raise example.refuse(f"message {number} has the role {role}; give {', '.join(ROLES)}")
    for key in sorted(message.keys() - {"role", "content", "name"}):
        if message[key] is not None:
            raise example.refuse(f"`{key}` in message {number} is not supported")


def parse_example(line: str, example: Example) -> Example:
    try:
        item = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise example.refuse(f"this line is not JSON on its own ({error}); {FORM}") from None
    if not isinstance(item, dict):
        raise example.refuse(FORM)
    text, messages = item.get("text"), item.get("messages")
    if (text is None) == (messages is None):
        raise example.refuse(FORM if text is None else "it has `text` and `messages`; keep one")
    if item.get("tools"):
        raise example.refuse("`tools` is not supported")
    if messages is not None and item.get("system"):
        raise example.refuse('move `system` into `messages`, as a message with the role "system"')
    if messages is None:
        if not isinstance(text, str) or not text:
            raise example.refuse("`text` must be a string that is not empty")
        example.text = text
    else:
        if not isinstance(messages, list):
            raise example.refuse("`messages` must be a list")
        for number, message in enumerate(messages, start=1):
            check_message(message, number, example)
        if not any(message["role"] == "assistant" for message in messages[1:]):
            raise example.refuse("the chat has no reply of the `assistant`, so nothing to learn")
        example.messages = messages
    if any(map(has_undecoded_bytes, example.texts())):
        raise example.refuse("it has half of a surrogate pair, which is no character")
    return example


def read_examples(path: Path) -> list[Example]:
    """Every line that is not blank. Keys other than `text` and `messages` are the user's own."""
    examples = [
        parse_example(line.removeprefix("\ufeff"), Example(path, number))
        for number, line in enumerate(read_text(path).split("\n"), start=1)
        if line.strip()
    ]
    if not examples:
        raise InputError(f"{path} has only blank lines.")
    return examples


class Encoder:
    """A token that is not learned is given as its complement, `~token`."""

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self._folder, self._tokenizer = folder, tokenizer
        self._end = end_id(folder, tokenizer)
        self._stops = set(stop_ids(folder, tokenizer))

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._folder, self._tokenizer)

    def encode_text(self, text: str) -> list[int]:
        ids = list(self._tokenizer.encode(text).ids)
        return ids if self._end is None or ids[-1:] == [self._end] else [*ids, self._end]

    def _reply_span(self, messages: Sequence[Message], index: int, whole: str) -> tuple[int, int]:
        """Where a reply lies in the whole chat's text: after its prompt, up to the next turn."""
        prompt = self._template.render(messages[:index], add_generation_prompt=True)
        so_far = self._template.render(messages[: index + 1])
        start, end = (len(os.path.commonprefix([part, whole])) for part in (prompt, so_far))
        if end == len(so_far) and start < end:
            return start, end
        # Some templates write a reply in another way once a later turn follows it.
        content = messages[index]["content"].strip()
        start = whole.find(content, start)
        if start < 0 or not content:
            raise InputError(f"the chat template does not keep message {index + 1} as it is")
        following = self._template.render(messages[: index + 2], add_generation_prompt=True)
        return start, max(start + len(content), len(os.path.commonprefix([following, whole])))

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        whole = self._template.render(messages)
        encoding = self._tokenizer.encode(whole, add_special_tokens=False)
        ids, offsets = encoding.ids, encoding.offsets
        tokens = [~token for token in ids]
        last = place = 0
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or index == 0:
                continue
            start, end = self._reply_span(messages, index, whole)
            while place < len(ids) and offsets[place][1] <= start:
                place += 1
            while place < len(ids) and offsets[place][0] < end:
                tokens[place], last = ids[place], place
                place += 1
                if ids[last] in self._stops:  # the model writes nothing after this
                    break
        return tokens[: last + 1]


def write_examples(examples: Sequence[Example], encoder: Encoder, path: Path) -> None:
    """In the form that examples/language_model/dataset.h describes."""
    with path.open("wb") as file:
        for example in examples:
            is_text = not example.messages
            try:
                tokens = (
                    encoder.encode_text(example.text)
                    if is_text
                    else encoder.encode_chat(example.messages)
                )
            except InputError as error:
                raise example.refuse(str(error)) from None
            if not any(token >= 0 for token in tokens[1:]):
                raise example.refuse("it has no token to learn")
            array("i", [example.line, is_text, len(tokens), *tokens]).tofile(file)
