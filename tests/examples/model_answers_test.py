"""The language-model example gives the answers of transformers, on every layout."""

import unittest

import torch
import transformers
from tiny_models import IDS, LLAMA, SEQUENCE, TinyModels

from compare_models import compare
from lm.folder import InputError
from lm.job import run_tasks
from lm.tokenizer import begin_ids


class ModelAnswers(TinyModels):
    def test_gpt2(self):
        self.save_gpt2()
        runs = [(1, self.tensor, []), (2, self.tensor, []), (3, self.tensor, SEQUENCE)]
        runs.append((4, self.mixed, [*SEQUENCE, "--recompute"]))
        self.assertTrue(compare(self.folder, IDS, runs))

    def test_tied_llama_in_several_files(self):
        self.save(transformers.LlamaConfig(**LLAMA, tie_word_embeddings=True), max_shard_size="9KB")
        self.assertTrue((self.folder / "model.safetensors.index.json").exists())
        runs = [(1, self.tensor, []), (2, self.tensor, SEQUENCE), (4, self.tensor, SEQUENCE)]
        self.assertTrue(compare(self.folder, IDS, runs))

    def test_llama3_with_biases_and_an_older_config(self):
        self.save(
            transformers.LlamaConfig(**LLAMA, head_dim=16, attention_bias=True, mlp_bias=True)
        )
        scaling = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
        scaling["original_max_position_embeddings"] = 32
        self.edit_config(rope_parameters=None, rope_theta=500, rope_scaling=scaling)
        self.assertTrue(compare(self.folder, IDS, [(4, self.tensor, [])]))

    def test_stages(self):
        self.save(transformers.LlamaConfig(**LLAMA, tie_word_embeddings=True))
        stages = self.layout("pipeline: 2, pipeline_schedule: zero_bubble")
        self.assertTrue(compare(self.folder, IDS, [(4, stages, [])]))

    def test_a_resumed_training_is_exported_for_transformers(self):
        llama = transformers.LlamaConfig(**LLAMA, attention_bias=True)
        for name, save in [("llama", lambda: self.save(llama)), ("gpt2", self.save_gpt2)]:
            save()
            saved, exported = self.folder / f"{name}-checkpoint", self.folder / name
            common = ["--batch=3", "--window=9", "--learning-rate=0.01", "--dropout=0.2"]

            def run(tasks, ranks, layout, *flags, common=common):
                return run_tasks(self.folder, tasks, IDS, ranks, layout, [*common, *flags])

            straight = run(["finetune"], 1, self.tensor, "--steps=6")[0]
            flags = [f"--checkpoint={saved}", "--save-every=2"]
            report, before = run(
                ["verify", "finetune"], 4, self.mixed, "--steps=3", *flags, *SEQUENCE
            )
            self.assertIn("verify: ok", report)
            flags += [f"--export={exported}", f"--logits={self.folder / 'logits.pt'}"]
            after, _ = run(["finetune", "score"], 3, self.tensor, "--steps=6", *flags)
            torch.testing.assert_close(before + after, straight, rtol=0, atol=1e-4)

            model, news = transformers.AutoModelForCausalLM.from_pretrained(
                exported, output_loading_info=True
            )
            self.assertFalse(any(news.values()), news)
            logits = model(torch.tensor([IDS["text"][:9]])).logits[0]
            torch.testing.assert_close(
                logits, torch.load(self.folder / "logits.pt"), rtol=0, atol=1e-4
            )

    def test_the_script_takes_text_and_names_what_it_cannot_run(self):
        self.save(transformers.LlamaConfig(**LLAMA, eos_token_id=None))
        self.save_tokenizer()
        text = self.folder / "my text.txt"
        text.write_text("w1 w2 w3\r\nw4", encoding="utf-8-sig")

        script = self.script
        words = script("generate", "--prompt", "w5 $(x) w7", "--new-tokens", "70").stdout.split()
        self.assertEqual((words[:3], len(words)), (["w5", "w0", "w7"], 73))  # past the context
        self.assertIn("4 tokens, loss", script("score", "--text", text).stdout)
        self.edit_config(rope_parameters={"rope_type": "dynamic"})
        refused = script("score", "--text", text)
        self.assertEqual(refused.returncode, 1)
        self.assertIn("the rope type `dynamic` is not supported", refused.stderr)

    def test_without_a_prompt_generation_starts_from_the_begin_token(self):
        self.save(transformers.LlamaConfig(**LLAMA, bos_token_id=9, eos_token_id=None))
        self.save_tokenizer()
        model = transformers.AutoModelForCausalLM.from_pretrained(self.folder)
        expected = model.generate(max_new_tokens=32, do_sample=False)[0].tolist()
        self.assertEqual(self.script("generate").stdout.split(), [f"w{i}" for i in expected])
        self.write_json("generation_config.json")
        self.edit_config(bos_token_id=None)
        with self.assertRaisesRegex(InputError, "give --prompt"):
            begin_ids(self.folder)

    def test_rope_keys_take_precedence_as_in_transformers(self):
        self.save(transformers.LlamaConfig(**LLAMA, head_dim=16, rope_theta=50))
        scaling = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
        inner = scaling | {"original_max_position_embeddings": 32}
        for changes in [
            dict(rope_scaling=scaling),  # beside rope_parameters, whose theta is then dropped
            dict(rope_scaling={}, rope_parameters=inner, original_max_position_embeddings=8),
        ]:
            self.assertTrue(compare(self.copy_with(**changes), IDS, [(1, self.tensor, [])]))

    def test_gpt2_aliases_win_and_harmless_keys_pass(self):
        self.save_gpt2()
        self.edit_config(n_embd=8, hidden_size=20, n_layer=1, num_hidden_layers=2)
        self.edit_config(num_attention_heads=2, n_positions=9, max_position_embeddings=64)
        self.edit_config(is_causal=True, sliding_window=64, reorder_and_upcast_attn=True)
        self.edit_config(pad_token_id=IDS["text"][1], pruned_heads={})
        self.assertTrue(compare(self.folder, IDS, [(1, self.tensor, [])]))


if __name__ == "__main__":
    unittest.main()
