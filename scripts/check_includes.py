"""Refuses an include that goes against the order of the folders.

A file may include its own folder, and the folders before it in FOLDERS. A public header counts as
part of the folder that implements it.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Each folder, with the public headers that it implements.
FOLDERS: dict[str, list[str]] = {
    "src/util": ["errors.h", "parallel/reduce_op.h"],
    "src/kernels": [],
    "src/memory": ["parallel/memory_pool.h"],
    "src/config": ["config/layout.h"],
    "src/schedule": [],
    "src/transport/liveness": [],
    "src/transport": [],
    "src/transport/shm": [],
    "src/transport/c10d": [],
    "src/transport/hosts": [],
    "src/launch": ["cpu_kernels.h"],
    "src/safetensors": [],
    "parallel/groups": [
        "parallel/group.h",
        "parallel/pending.h",
        "parallel/process_group_manager.h",
    ],
    "parallel/collectives": [
        "parallel/collectives.h",
        "parallel/partition.h",
        "parallel/primitives.h",
    ],
    "parallel/backend": ["parallel/c10d_backend.h"],
    "parallel/sharding": ["layers/placement.h"],
    "parallel/losses": ["parallel/losses.h", "parallel/vocabulary.h"],
    "layers": [
        "layers/activations.h",
        "layers/dropout.h",
        "layers/embedding.h",
        "layers/label.h",
        "layers/sharded_weight.h",
        "layers/skip_init.h",
        "layers/sync_batch_norm.h",
    ],
    "layers/linear": ["layers/linear.h"],
    "layers/context": ["layers/context_parallel.h"],
    "layers/tiles": [
        "layers/conv.h",
        "layers/halo.h",
        "layers/pooling.h",
        "layers/tile_holder.h",
    ],
    "layers/experts": ["layers/experts.h"],
    "layers/inference": ["layers/inference.h"],
    "layers/model": [
        "layers/fully_shard.h",
        "layers/lora.h",
        "layers/model_state.h",
        "layers/module_ref.h",
        "layers/parallelize.h",
        "layers/quantize.h",
        "layers/shared_weights.h",
    ],
    "training": ["training/recompute.h"],
    "training/data_parallel": [
        "training/distributed_data_parallel.h",
        "training/gradients.h",
        "training/sampler.h",
    ],
    "training/optim": ["training/adamw.h"],
    "training/checkpoint": ["training/checkpoint.h", "training/safetensors.h"],
    "training/pipeline": ["training/pipeline.h"],
    "training/verify": ["training/verify.h"],
    "include": ["shardwise.h"],
    "models": [
        "models/adapter.h",
        "models/causal_lm.h",
        "models/config.h",
        "models/decoder.h",
        "models/decoder_block.h",
        "models/generate.h",
        "models/kv_cache.h",
        "models/mixture.h",
        "models/pretrained.h",
    ],
    "python": [],
    "tools": [],
    "examples": [],
    "bench": [],
}
# These count whole. Any other subfolder needs a place of its own in FOLDERS.
WITH_SUBFOLDERS = ("src/transport/c10d", "models", "examples")

ORDER = list(FOLDERS)
OWNERS = {f"include/shardwise/{name}": owner for owner, names in FOLDERS.items() for name in names}
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]')


def includes_of(
    source: Path, root: Path, roots: tuple[str, ...] = (".", "src", "include")
) -> Iterator[tuple[int, Path]]:
    """The line and the path of each include that is a file of this project."""
    for number, line in enumerate(source.read_text(encoding="utf-8").splitlines(), start=1):
        if found := INCLUDE.match(line):
            for folder in (source.parent, *(root / name for name in roots)):
                if (folder / found[1]).is_file():
                    yield number, (folder / found[1]).resolve()
                    break


def folder_of(name: Path) -> str | None:
    """The entry of FOLDERS that a path from the root belongs to."""
    if name.parts[0] == "include":
        return OWNERS.get(name.as_posix())
    whole = (folder for folder in WITH_SUBFOLDERS if name.is_relative_to(folder))
    folder = next(whole, name.parent.as_posix())
    return folder if folder in FOLDERS else None


def problems(root: Path) -> Iterator[str]:
    tops = {folder.split("/")[0] for folder in FOLDERS}
    for source in sorted(path for top in tops for path in (root / top).rglob("*")):
        if source.suffix not in (".h", ".cpp", ".cu"):
            continue
        name = source.relative_to(root)
        own = folder_of(name)
        if own is None:
            yield f"{name}: it has no place in the order; add one to FOLDERS in check_includes.py"
            continue
        for line, header in includes_of(source, root):
            if not header.is_relative_to(root):
                continue
            theirs = folder_of(header.relative_to(root))
            if theirs is None or ORDER.index(theirs) > ORDER.index(own):
                yield (
                    f"{name}:{line}: {own} may not include {header.relative_to(root)}, since "
                    f"{theirs or 'its folder'} does not come before it; move what both need to the "
                    "earlier folder"
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the checkout")
    if found := list(problems(parser.parse_args().root.resolve())):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
