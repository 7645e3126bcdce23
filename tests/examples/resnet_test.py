"""The ResNet example, with random weights. ./run models checks the published ones."""

import tempfile
import unittest
from pathlib import Path

import numpy
import torch
from PIL import ExifTags, Image
from safetensors.torch import save_file

from check_resnet import differences, stock_answers
from compare.stock_resnet import ResNet18
from resnet import LAYOUT, read_picture, run_resnet


class ResNet(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def test_tiles_give_the_stock_logits_and_gradients(self):
        torch.manual_seed(0)
        weights, layout = self.folder / "model.safetensors", self.folder / "layout.yaml"
        save_file(ResNet18().state_dict(), weights)
        layout.write_text(LAYOUT.read_text() + "  share_gpus: true\n")
        # The last stage has one column, so two ranks get empty tiles.
        inputs = {"images": torch.randn(3, 3, 45, 30).double(), "labels": torch.tensor([3, 999, 0])}
        found = run_resnet(weights, inputs, 4, layout, ["--steps=1"])
        self.assertLess(max(differences(found, stock_answers(weights, inputs))), 1e-10)

    def test_a_picture_reads_alike_however_it_is_stored(self):
        grays = numpy.random.default_rng(0).integers(0, 256, (8, 8), dtype=numpy.uint8)
        grays[0] = 255
        gray = Image.fromarray(grays)
        transparent = gray.convert("RGBA")
        transparent.paste((0, 0, 0, 0), (0, 0, 8, 1))
        turned = Image.Exif()
        turned[ExifTags.Base.Orientation] = 6

        def read(picture, **options):
            picture.save(self.folder / "picture.png", **options)
            return read_picture(self.folder / "picture.png", 8)

        expected = read(gray.convert("RGB"))
        for found in [
            read(gray),
            read(gray.convert("P")),
            read(transparent),
            read(Image.fromarray(grays.astype(numpy.uint16) * 257)),
            read(gray.rotate(90), exif=turned),
        ]:
            torch.testing.assert_close(found, expected)


if __name__ == "__main__":
    torch.set_num_threads(1)
    unittest.main()
