"""Finds or downloads a model's folder, and reads text and JSON files."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

# --export copies these; models/folder.cpp lists them too.
COMPANION_FILES = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]
ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]
MODEL_FILES = [
    "config.json",
    *ADAPTER_FILES,
    "model*.safetensors",
    "model.safetensors.index.json",
    *COMPANION_FILES,
]


class InputError(ValueError):
    """A file that cannot be used. The message names the file and the cause."""


def has_undecoded_bytes(typed: str) -> bool:
    """Python turns the bytes of an argument or a line that it cannot decode into surrogates."""
    return any("\ud800" <= character <= "\udfff" for character in typed)


def read_text(path: Path) -> str:
    """A UTF-8 file, without its byte-order mark, and with "\\n" for every line ending."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise InputError(f"There is no file {path}.") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 ({error}); save it as that.") from None
    if "\0" in text:  # UTF-16 without a byte-order mark often passes for UTF-8
        raise InputError(f"{path} has NUL bytes, as UTF-16 does; save it as UTF-8.")
    if not text:
        raise InputError(f"{path} is empty.")
    return text


def read_json(path: Path) -> dict[str, Any]:
    """The file's keys that are not null, or none if there is no such file."""
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a JSON object.")
    return {key: value for key, value in content.items() if value is not None}


def model_folder(name: str, revision: str | None = None) -> Path:
    """The folder of that name, or else the hub's model."""
    if Path(name).is_dir():
        return Path(name)
    if name.startswith((".", "/", "~")) or Path(name).exists():
        raise InputError(f"{name} is not a folder; give a model's folder, or its name on the hub.")
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=MODEL_FILES))
    except (OSError, ValueError) as error:
        raise InputError(f"{name} is not a folder, and the hub did not give it: {error}") from None


def with_base_model(folder: Path, scratch: Path) -> Path:
    """For a folder of only an adapter: one with links to its files, and to its base model's."""
    path = folder / "adapter_config.json"
    if not path.exists() or any(folder.glob("model*.safetensors")):
        return folder
    config = read_json(path)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not isinstance(name, str) or not name or not isinstance(revision, str | None):
        raise InputError(f"{path}: give the model's name or folder as `base_model_name_or_path`")
    try:
        base = model_folder(name, revision)
    except InputError as error:
        raise InputError(f"{path} names its base model, but {error}") from None
    files = {file.name: file for file in base.iterdir()}
    if (folder / "tokenizer_config.json").exists():  # the base's template would win over its own
        files = {name: file for name, file in files.items() if "chat_template" not in name}
    own = (folder / name.split("/")[0] for name in [*COMPANION_FILES, *ADAPTER_FILES])
    files |= {file.name: file for file in own if file.exists()}
    joined = scratch / "model"
    joined.mkdir()
    for name, file in files.items():
        (joined / name).symlink_to(file.absolute())
    return joined
