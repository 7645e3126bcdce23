"""The language-model example with experts, and with its context split."""

import unittest

import torch
import transformers
from tiny_models import IDS, LLAMA, SEQUENCE, TinyModels

from compare_models import compare
from lm.job import run_tasks

# transformers' grouped products need widths that are multiples of 4.
MIXTRAL = LLAMA | dict(intermediate_size=20, num_local_experts=3, sliding_window=7)
CONTEXT = ["--context-group=context"]


class ModelExperts(TinyModels):
    def setUp(self):
        super().setUp()
        self.save(transformers.MixtralConfig(**MIXTRAL))
        self.split = self.layout("axes: {context: 2}, groups: {both: [tensor, context]}, tensor: 2")

    def test_generation_scores_and_training_are_those_of_transformers(self):
        runs = [(2, self.tensor, []), (4, self.split, [*CONTEXT, *SEQUENCE, "--expert-group=both"])]
        self.assertTrue(compare(self.folder, IDS, runs))

    def test_training_with_a_balancing_loss_resumes_on_another_layout_and_is_exported(self):
        def losses(ranks, layout, *flags):
            options = ["--batch=3", "--window=9", "--learning-rate=0.01", *flags]
            return run_tasks(self.folder, ["finetune"], IDS, ranks, layout, options)[0]

        straight = losses(1, self.tensor, "--steps=4", "--balancing-loss=0.5")
        self.assertGreater(straight[0], losses(1, self.tensor, "--steps=1")[0] + 0.5)
        flags = ["--balancing-loss=0.5", f"--checkpoint={self.folder / 'saved'}"]
        before = losses(4, self.split, "--steps=2", *flags, *CONTEXT)
        stages = self.layout("pipeline: 2, pipeline_schedule: zero_bubble")
        after = losses(2, stages, "--steps=4", *flags, f"--export={self.folder / 'tuned'}")
        torch.testing.assert_close(before + after, straight, rtol=0, atol=1e-4)
        self.assertTrue(compare(self.folder / "tuned", IDS, [(1, self.tensor, [])]))

    def test_keys_and_options_that_cannot_be_obeyed_are_named(self):
        for key, value in [
            ("router_jitter_noise", 0.1),
            ("num_experts_per_tok", 4),
            ("num_experts", 2),
            ("num_local_experts", 10**6),
            ("layer_types", ["full_attention", "sliding_attention"]),
        ]:
            cause = "4096 experts" if key == "num_local_experts" else key
            self.assert_refused(self.program("score", folder=self.copy_with(**{key: value})), cause)
        self.assert_refused(self.program("score", "--balancing-loss=1"), "has no effect")
        self.assert_refused(self.program("generate", *CONTEXT), "has no effect")
        self.assert_refused(self.program("score", *CONTEXT), "context")
        self.assert_refused(self.program("finetune", "--lora=2", "--lora-targets=w1"), "`w1`")


if __name__ == "__main__":
    unittest.main()
