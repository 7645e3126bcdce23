"""A model's tokenizer, and the tokens with which a text begins and ends."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from .folder import InputError, read_json, read_text


def load_tokenizer(folder: Path, texts: Sequence[str] = ()) -> Tokenizer:
    """The folder's tokenizer.json, if its config agrees with it on how to read `texts`."""
    path = folder / "tokenizer.json"
    content = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(content)
    except Exception as error:  # tokenizers raises no narrower class
        raise InputError(f"{path} is not a tokenizer: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    config = tokenizer_config(folder)
    check_tokenizer(tokenizer, config, folder, texts)
    tokenizer.encode_special_tokens = bool(config.get("split_special_tokens"))
    return tokenizer


def tokenizer_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # only then does transformers read the older files
        config |= read_json(folder / "special_tokens_map.json")
        config["added_tokens"] = list(read_json(folder / "added_tokens.json"))
    return config


def token_texts(value: object) -> list[str]:
    """The tokens in a config's value: a string, an AddedToken's fields, or several of those."""
    if isinstance(value, dict):
        value = value["content"] if "content" in value else list(value.values())
    if isinstance(value, list):
        return [text for item in value for text in token_texts(item)]
    return [value] if isinstance(value, str) and value else []


def check_tokenizer(
    tokenizer: Tokenizer, config: dict[str, Any], folder: Path, texts: Sequence[str]
) -> None:
    """Refuses a tokenizer config that asks for something other than tokenizer.json does."""
    where = f"the tokenizer config in {folder}"
    for key in ["auto_map", "fast_tokenizer_files"]:
        if config.get(key):
            raise InputError(f"{where}: `{key}` is not supported")
    prefix = getattr(tokenizer.pre_tokenizer, "add_prefix_space", None)
    if scheme := getattr(tokenizer.pre_tokenizer, "prepend_scheme", None):
        prefix = scheme != "never"
    if prefix is not None and config.get("add_prefix_space", prefix) != prefix:
        raise InputError(f"{where}: `add_prefix_space` disagrees with tokenizer.json")
    for key, value in config.items():
        is_added = key in ["added_tokens", "added_tokens_decoder"]
        for token in token_texts(value) if is_added or key.endswith(("_token", "_tokens")) else []:
            # An added token has an id that the model may generate. A special token that is only
            # named, as a padding token often is, matters only in a text that has it.
            matters = is_added or any(token in text for text in texts)
            if matters and tokenizer.token_to_id(token) is None:
                raise InputError(f"{where}: `{key}` has {token!r}, which tokenizer.json lacks")


def stop_ids(folder: Path, tokenizer: Tokenizer) -> list[int]:
    """Every end token that the folder names. A chat model often names its own in only one file."""
    end_tokens = token_texts(tokenizer_config(folder).get("eos_token"))
    stops = {tokenizer.token_to_id(token) for token in end_tokens} - {None}
    for path in [folder / "config.json", folder / "generation_config.json"]:
        value = read_json(path).get("eos_token_id", [])
        ids = value if isinstance(value, list) else [value]
        if any(type(item) is not int for item in ids):
            raise InputError(f"{path}: `eos_token_id` cannot be {json.dumps(value)}")
        stops.update(ids)
    return sorted(stops)


def end_id(folder: Path, tokenizer: Tokenizer) -> int | None:
    """What ends a text in training: the tokenizer's own end token, or else the model's first."""
    own = map(tokenizer.token_to_id, token_texts(tokenizer_config(folder).get("eos_token")))
    ids = [token for token in own if token is not None] + stop_ids(folder, tokenizer)
    return int(ids[0]) if ids else None


def begin_ids(folder: Path) -> list[int]:
    """What a text without a prompt starts from, as in transformers."""
    for path in [folder / "generation_config.json", folder / "config.json"]:
        value = read_json(path).get("bos_token_id")
        if type(value) is int:
            return [value]
        if value is not None:
            raise InputError(f"{path}: `bos_token_id` cannot be {json.dumps(value)}")
    raise InputError(f"{folder} names no `bos_token_id` to start from; give --prompt")
