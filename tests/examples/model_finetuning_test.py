"""The language-model example's fine-tuning: dropout, checkpoints, divergence and exports."""

import json
import unittest

import safetensors.torch
import torch
import transformers
from tiny_models import IDS, LLAMA, SEQUENCE, TinyModels

from lm.folder import COMPANION_FILES
from lm.job import run_tasks


class ModelFinetuning(TinyModels):
    def test_dropout_is_the_same_on_every_layout(self):
        self.save_gpt2()

        def losses(ranks, layout, *flags):
            options = ["--batch=3", "--window=9", "--learning-rate=0.01", *flags]
            return torch.tensor(
                run_tasks(self.folder, ["finetune"], IDS, ranks, layout, options)[0]
            )

        alone = losses(1, self.tensor, "--dropout=0.3")
        split = losses(4, self.mixed, "--dropout=0.3", "--recompute", *SEQUENCE)
        torch.testing.assert_close(split, alone, rtol=0, atol=1e-4)
        plain = losses(1, self.tensor)
        self.assertGreater((plain - alone).abs().max(), 0.01)
        torch.testing.assert_close(losses(2, self.tensor, "--bfloat16"), plain, rtol=0, atol=0.05)

    def test_a_run_with_dropout_moves_between_numbers_of_stages(self):
        self.save(transformers.LlamaConfig(**LLAMA | {"num_hidden_layers": 3}))
        stages = self.layout("pipeline_schedule: zero_bubble, pipeline: auto")
        for extra in [[], ["--lora=2", "--int8"]]:
            flags = ["--batch=3", "--micro-batch=1", "--window=9", "--dropout=0.2", *extra]

            def losses(ranks, *more, flags=flags):
                options = [*flags, "--learning-rate=0.01", *more]
                return run_tasks(self.folder, ["finetune"], IDS, ranks, stages, options)[0]

            saved = f"--checkpoint={self.folder / f'checkpoint{len(extra)}'}"
            moved = [losses(n, saved, f"--steps={end}") for n, end in [(3, 2), (1, 3), (2, 5)]]
            torch.testing.assert_close(sum(moved, []), losses(1), rtol=0, atol=1e-4)
        self.assertIn("verify: ok", run_tasks(self.folder, ["verify"], IDS, 3, stages, [])[0])

    def test_the_padding_row_gets_no_lookup_gradient(self):
        self.save(transformers.LlamaConfig(**LLAMA))
        pad, other = IDS["text"][3:5]
        self.edit_config(pad_token_id=pad - 101)  # counted from the end, and held by rank 1
        exported = self.folder / "tuned"
        flags = ["--steps=1", "--batch=1", "--learning-rate=0.1", f"--export={exported}"]
        self.assert_runs(self.program("finetune", *flags, ranks=2))

        model, tuned = map(transformers.LlamaForCausalLM.from_pretrained, [self.folder, exported])
        text = torch.tensor([IDS["text"][:65]])
        torch.nn.functional.cross_entropy(model(text[:, :-1]).logits[0], text[0, 1:]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        torch.optim.AdamW(model.parameters(), lr=0.1).step()
        expected, found = (m.model.embed_tokens.weight[[pad, other]] for m in (model, tuned))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)

    def test_a_checkpoint_resumes_only_its_own_run(self):
        self.save(transformers.LlamaConfig(**LLAMA))
        saved = self.folder / "checkpoint"

        def finetune(*flags, steps=3, **options):
            flags += (f"--checkpoint={saved}", f"--steps={steps}", "--window=9", "--dropout=0.1")
            return self.program("finetune", *flags, **options)

        self.assert_runs(finetune(steps=2, ranks=2))
        retrained = self.copy_with()
        weights = safetensors.torch.load_file(self.folder / "model.safetensors")
        weights["model.layers.1.mlp.up_proj.weight"][-1, -1] += 0.1
        safetensors.torch.save_file(weights, retrained / "model.safetensors")
        self.assert_refused(finetune(folder=retrained), "another model")
        self.assert_refused(finetune(folder=self.copy_with(hidden_act="relu")), "another model")
        self.assert_refused(finetune(ids={"text": IDS["text"][::-1]}), "another --text")
        self.assert_refused(finetune("--seed=1"), "another --seed")
        self.assert_refused(finetune(steps=1), "already past --steps 1")
        moved = self.copy_with(transformers_version="0")
        self.assertIn("after step 2", self.assert_runs(finetune("--bfloat16", folder=moved)))

        # The first release saved only the step, the batch and the window.
        path = saved / "model.safetensors.index.json"
        index = json.loads(path.read_text())
        del index["metadata"]["shardwise"]["checksum"]
        for key in ["model", "text", "seed"]:
            del index["metadata"]["shardwise"]["values"][key]
            del index["metadata"]["shardwise"]["state_map"][f"values.{key}"]
        path.write_text(json.dumps(index))
        self.assertIn("after step 3", self.assert_runs(finetune(steps=4)))
        self.save_gpt2()
        self.assert_refused(finetune(steps=5), "cannot resume --checkpoint")

    def test_a_diverged_run_keeps_its_checkpoint_and_exports_nothing(self):
        llama = transformers.LlamaConfig(**LLAMA)
        for name, save in [("llama", lambda: self.save(llama)), ("gpt2", self.save_gpt2)]:
            save()
            saved, exported = self.folder / f"{name}-checkpoint", self.folder / name
            common = ["finetune", "--window=9", f"--checkpoint={saved}"]
            self.assert_runs(self.program(*common, "--steps=1"))
            good = {path: path.read_bytes() for path in saved.iterdir()}
            for ranks, flags in [
                (2, ["--learning-rate=1e30", "--steps=2"]),  # the last step, with finite weights
                (1, ["--learning-rate=1e30", "--steps=4", "--save-every=1"]),
                (1, ["--learning-rate=1e30", "--steps=4"]),
                (1, ["--learning-rate=100", "--steps=2"]),  # only the loss shows it
            ]:
                with self.subTest(name, flags=flags):
                    outcome = self.program(*common, *flags, f"--export={exported}", ranks=ranks)
                    self.assert_refused(outcome, "training diverged")
                    self.assertEqual({path: path.read_bytes() for path in saved.iterdir()}, good)
                    self.assertEqual(list(exported.glob("*")), [])

    def test_an_export_has_every_file_that_is_downloaded(self):
        self.save_gpt2()
        self.save_tokenizer()
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(self.folder)
        tokenizer.chat_template = {"default": "{{ messages }}", "tools": "{{ tools }}"}
        tokenizer.save_pretrained(self.folder)
        for name in COMPANION_FILES:
            if not any(self.folder.glob(name)):
                (self.folder / name).write_text("{}", encoding="utf-8-sig")
        exported = self.folder / "new" / "tuned"
        command = ["finetune", "--steps=1", f"--export={exported}"]
        self.assert_runs(self.program(*command))
        self.assertEqual([name for name in COMPANION_FILES if not any(exported.glob(name))], [])
        found = transformers.PreTrainedTokenizerFast.from_pretrained(exported)
        self.assertEqual(found.chat_template, tokenizer.chat_template)

        (self.folder / "chat_template.jinja").unlink()
        self.assert_refused(self.program(*command), "would take its chat_template.jinja")
        same = [f"--export={self.folder}/a/", f"--checkpoint={self.folder}/./a"]
        self.assert_refused(self.program("finetune", *same), "cannot export")


if __name__ == "__main__":
    unittest.main()
