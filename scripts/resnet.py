"""Classifies pictures with a published ResNet-18, on ranks that each see one tile of a picture."""

import argparse
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

from lm.folder import read_json

MODEL = "timm/resnet18.a1_in1k"
# timm's files do not name the ImageNet classes, and this model's config does.
CLASS_NAMES = "microsoft/resnet-50"
LAYOUT = Path(__file__).resolve().parent.parent / "configs/resnet.yaml"
MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
MAX_SIZE = 16384


def read_picture(path: Path, size: int) -> torch.Tensor:
    """`[3, size, size]`: the largest square in the middle, normalized as the model was trained."""
    with Image.open(path) as stored:
        picture = ImageOps.exif_transpose(stored)
    if picture.mode.startswith("I"):  # 16 bits, which `convert` would clip and not scale
        picture = picture.point(lambda value: value / 257)
    white = Image.new("RGBA", picture.size, "white")
    flat = Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")
    pixels = torch.tensor(numpy.asarray(ImageOps.fit(flat, (size, size))))
    return ((pixels / 255 - MEAN) / DEVIATION).permute(2, 0, 1)


def run_resnet(
    weights: Path,
    inputs: dict[str, torch.Tensor],
    ranks: int,
    layout: Path = LAYOUT,
    options: Sequence[str] = (),
) -> dict[str, torch.Tensor]:
    """The C++ program's logits, and if it trains, its losses and first gradients."""
    with tempfile.TemporaryDirectory() as scratch:
        given, results = Path(scratch, "input.safetensors"), Path(scratch, "output.safetensors")
        save_file({name: tensor.contiguous() for name, tensor in inputs.items()}, given)
        command = ["shardwise", "run", "-n", str(ranks), "--no-label", "--", "resnet"]
        command += [str(weights.absolute()), str(given), str(results), f"--layout={layout}"]
        subprocess.run([*command, *options], check=True)
        return dict(load_file(results))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run resnet", description=__doc__, allow_abbrev=False)
    parser.add_argument("pictures", nargs="+", type=Path)
    parser.add_argument("-n", "--ranks", type=int, default=4, help="processes; default: 4")
    parser.add_argument("--layout", type=Path, default=LAYOUT)
    parser.add_argument("--size", type=int, default=288, help="pixels on a side; default: 288")
    parser.add_argument(
        "--labels", type=int, nargs="+", help="then train, with a class from 0 to 999 for each"
    )
    parser.add_argument("--steps", type=int, help="of training; default: 5")
    arguments = parser.parse_args()
    if not 1 <= arguments.size <= MAX_SIZE:
        parser.error(f"give a --size from 1 to {MAX_SIZE}")
    if arguments.labels is None:
        if arguments.steps is not None:
            parser.error("--steps has no effect without --labels; leave it out")
    elif len(arguments.labels) != len(arguments.pictures):
        parser.error("give --labels one class for each picture")
    elif not all(0 <= label < 1000 for label in arguments.labels):
        parser.error("give --labels from 0 to 999")
    elif arguments.steps is not None and arguments.steps < 1:
        parser.error("give 1 or more --steps")
    return arguments


def classify(arguments: argparse.Namespace) -> None:
    pictures = []
    for path in arguments.pictures:
        try:
            pictures.append(read_picture(path, arguments.size))
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise SystemExit(f"{path} cannot be read as a picture: {error}") from None
    inputs = {"images": torch.stack(pictures)}
    options = []
    if arguments.labels:
        inputs["labels"] = torch.tensor(arguments.labels)
        options.append(f"--steps={arguments.steps or 5}")
    weights = Path(hf_hub_download(MODEL, "model.safetensors"))
    names = read_json(Path(hf_hub_download(CLASS_NAMES, "config.json")))["id2label"]
    logits = run_resnet(weights, inputs, arguments.ranks, arguments.layout, options)["logits"]
    for path, probabilities in zip(arguments.pictures, logits.softmax(1), strict=True):
        print(f"{path}{', before training' * bool(arguments.labels)}:")
        for probability, index in zip(*probabilities.topk(3), strict=True):
            print(f"  {probability:6.1%}  {index:3}  {names[str(int(index))]}")


if __name__ == "__main__":
    try:
        classify(parse_arguments())
    except subprocess.CalledProcessError as error:
        raise SystemExit(error.returncode) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except (OSError, ValueError) as error:
        raise SystemExit(f"{type(error).__name__}: {error}") from None
