"""Renders a model's chat template as transformers does, in Jinja2's sandbox."""

import json
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from .folder import InputError, read_text
from .tokenizer import token_texts, tokenizer_config

Message = dict[str, str]


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is only its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja2's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def find_template(folder: Path, config: dict[str, Any]) -> tuple[Path, str]:
    if (path := folder / "chat_template.jinja").exists():
        return path, read_text(path)
    template = config.get("chat_template")
    if isinstance(template, list):
        named = (item for item in template if isinstance(item, dict))
        template = {item.get("name"): item.get("template") for item in named}
    if isinstance(template, dict):
        template = template.get("default")
    if not isinstance(template, str):
        raise InputError(
            f"{folder} has no chat template; choose an instruction-tuned model, or use `generate`"
        )
    return folder / "tokenizer_config.json", template


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        config = tokenizer_config(folder)
        self._tokenizer = tokenizer
        self._path, source = find_template(folder, config)
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", GenerationTag],
        )
        environment.filters["tojson"] = to_json
        environment.globals["raise_exception"] = raise_exception
        environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        for key, value in config.items():
            if key.endswith("_token") and (texts := token_texts(value)):
                environment.globals[key] = texts[0]
        try:
            self._template = environment.from_string(source)
        except TemplateError as error:
            raise InputError(f"{self._path}: the chat template is not valid: {error}") from None

    def render(self, messages: Sequence[Message], add_generation_prompt: bool = False) -> str:
        try:
            return self._template.render(
                messages=list(messages),
                add_generation_prompt=add_generation_prompt,
                tools=None,
                documents=None,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"{self._path}: the chat template failed: {error}") from None

    def encode(self, messages: list[Message]) -> list[int]:
        """The tokens of the conversation, up to where the assistant's next reply starts."""
        text = self.render(messages, add_generation_prompt=True)
        # The template writes the begin token itself, if the model has one.
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
