"""The check of ./run models that a published ResNet-18 on tiles equals stock PyTorch."""

import tempfile
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from matplotlib.cbook import get_sample_data
from safetensors.torch import load_file

from check_finetuning import report
from compare.stock_resnet import ResNet18
from resnet import LAYOUT, MODEL, read_picture, run_resnet

# Of each tensor's norm. In float32, rounding moves a few values across ReLU's corner, and each of
# those changes the gradients by far more than it changes the logits.
TOLERANCES = {torch.float64: (1e-10, 1e-10), torch.float32: (1e-5, 2e-2)}


def stock_answers(weights: Path, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """In float64, under the names that the C++ program gives its results."""
    model = ResNet18().double().eval()
    model.load_state_dict(load_file(weights))
    images = inputs["images"].double()
    logits = model(images).detach()
    loss = torch.nn.functional.cross_entropy(model.train()(images), inputs["labels"])
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))
    return {"logits": logits, "loss.1": loss.detach()} | gradients


def differences(
    found: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]
) -> tuple[float, float]:
    """The largest relative one of the logits and the loss, and that of the gradients."""
    gaps = {name: (found[name] - x).norm() / x.norm() for name, x in expected.items()}
    outputs = torch.stack([gaps.pop("logits"), gaps.pop("loss.1")])
    return float(outputs.max()), float(torch.stack(list(gaps.values())).max())


def check_resnet() -> bool:
    print(f"{MODEL}: largest relative differences from stock PyTorch in float64", flush=True)
    weights = Path(hf_hub_download(MODEL, "model.safetensors"))
    picture = read_picture(Path(str(get_sample_data("grace_hopper.jpg", asfileobj=False))), 288)
    images = torch.stack([picture, picture.flip(1)])[:, :, :277]  # no rank count divides 277
    labels = torch.tensor([652, 457])
    expected = stock_answers(weights, {"images": images, "labels": labels})
    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        copies = Path(scratch, "layout.yaml")
        copies.write_text(LAYOUT.read_text() + "  data: 2\n")
        for label, ranks, layout in [("2 x 2 tiles", 4, LAYOUT), ("2 copies of 2 x 1", 4, copies)]:
            for dtype, limits in TOLERANCES.items():
                inputs = {"images": images.to(dtype), "labels": labels}
                found = run_resnet(weights, inputs, ranks, layout, ["--steps=1"])
                outputs, gradients = differences(found, expected)
                text = f"{label}, {dtype}: logits {outputs:.1e}, gradients {gradients:.1e}"
                passed &= report(text, outputs <= limits[0] and gradients <= limits[1])
    return passed
