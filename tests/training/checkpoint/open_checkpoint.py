"""Python's safetensors must find the one-process tensors in a checkpoint from four ranks."""

import json
import subprocess
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import torch
from safetensors import safe_open


def train_and_save(ranks, layout, *paths):
    command = ["shardwise", "run", "-n", str(ranks), "--", "scenarios", "train_and_save"]
    subprocess.run([*command, f"parallel: {layout}", *paths], check=True)


class OpenCheckpoint(unittest.TestCase):
    def test_it_holds_the_one_process_tensors(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        train_and_save(1, "{axes: {h: 1}}", folder / "alone", folder / "record.pt")
        train_and_save(4, "{tensor: 2, axes: {h: 2}}", folder)

        index = json.loads((folder / "model.safetensors.index.json").read_text())
        ours = index["metadata"]["shardwise"]
        found = {}
        for name, file in (index["weight_map"] | ours["state_map"]).items():
            with safe_open(folder / file, "pt") as tensors:
                checksums = {f"shardwise_checksum.{key}": mock.ANY for key in tensors.keys()}  # noqa: SIM118
                self.assertEqual(
                    tensors.metadata(), {"format": "pt", "shardwise_format": "1"} | checksums
                )
                found[name] = tensors.get_tensor(name)
        self.assertEqual(len(set(index["weight_map"].values())), 4)
        self.assertEqual(
            index["metadata"]["total_size"], sum(found[name].nbytes for name in index["weight_map"])
        )
        self.assertEqual(ours["tied"], {"head.weight": "tokens.weight"})
        self.assertEqual(found["values.step"], 3)

        expected = torch.load(folder / "record.pt", weights_only=False)
        self.assertGreater(len(expected), 20)
        for name, tensor in expected.items():
            stored = found[name.replace("head.", "tokens.")]
            torch.testing.assert_close(stored, tensor, rtol=0, atol=1e-10, msg=name)


if __name__ == "__main__":
    unittest.main()
