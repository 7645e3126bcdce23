"""The language-model example obeys or refuses each option, and each file of a model's folder."""

import unittest

import tokenizers
import torch
import transformers
from tiny_models import IDS, LLAMA, TinyModels

from lm import generation_config
from lm.folder import InputError, read_json, read_text
from lm.job import run_tasks
from lm.tokenizer import load_tokenizer, stop_ids


class ModelInputs(TinyModels):
    def test_a_layout_with_a_plan_is_refused(self):
        self.save_gpt2()
        self.tensor.write_text("parallel: {plan: {head: column}}")
        self.assert_refused(self.program("score"), "has a `plan`")

    def test_config_keys_that_are_not_implemented_are_named(self):
        self.save(transformers.LlamaConfig(**LLAMA))
        for key, value in [
            ("is_causal", None),
            ("sliding_window", 8),
            ("attention_chunk_size", 8),
            ("layer_types", ["full_attention", "sliding_attention"]),
            ("architectures", ["LlamaForSequenceClassification"]),
            ("auto_map", {"AutoModelForCausalLM": "custom.Model"}),
            ("is_encoder_decoder", True),
            ("transformers_weights", "other.safetensors"),
            ("rope_parameters", {"full_attention": {"rope_theta": 5}}),
            ("hidden_act", "mish"),
            ("pad_token_id", 101),
            ("num_hidden_layers", 2.5),
            ("num_hidden_layers", 10**6),
            ("partial_rotary_factor", 0.5),
            ("quantization_config", {"quant_method": "gptq"}),
            ("model_type", "falcon"),
        ]:
            with self.subTest(key):
                outcome = self.program("score", folder=self.copy_with(**{key: value}))
                self.assert_refused(outcome, f"`{key}`")

    def test_a_rope_factor_that_would_do_nothing_is_refused(self):
        self.save(transformers.LlamaConfig(**LLAMA))
        for scaling in [{"factor": 8}, {"factor": 8, "rope_type": "default"}]:
            outcome = self.program("score", folder=self.copy_with(rope_scaling=scaling))
            self.assert_refused(outcome, "a `factor` without a `rope_type`")

    def test_config_keys_that_an_option_overrides_are_reported_once(self):
        self.save_gpt2()
        self.edit_config(dtype=None, torch_dtype="float16", embd_pdrop=0)
        printed = self.assert_runs(self.program("finetune", "--steps=1", ranks=2))
        self.assertEqual(printed.count("`dtype` of float16 is not used"), 1)
        self.assertEqual(printed.count("dropout (attn_pdrop, resid_pdrop) is not used"), 1)

    def test_an_option_that_no_task_uses_is_named(self):
        for line in [
            "generate --checkpoint=X",
            "generate --temperature=5 --top-k=1",
            "generate --batch=2",
            "score --top-p=0.5",
            "generate --seed=1",
            "generate --window=8",
            "score --top-k=5",
            "score --dropout=0.1",
            "finetune --logits=X",
            "finetune --save-every=1",
            "verify --bfloat16",
        ]:
            with self.subTest(line):
                name = line.split()[1].split("=")[0]
                self.assert_refused(self.program(*line.split()), f"{name} has no effect")
        self.assert_refused(self.program("finetune", "--export", ""), "--export: the path is empty")
        self.assert_refused(self.program("finetune", "--dtype=float16"), "no loss scaling")
        self.assert_refused(self.program("verify", "--int8"), "--int8 freezes the weights")
        # The model does not exist, so these come before the download.
        for name in ["--text", "--export"]:
            done = self.script("generate", "--prompt=a", name, "X", model="no/model")
            self.assert_refused((done.returncode, done.stderr), f"{name} has no effect")
        for words, cause in [
            (["--max-new-tokens", "5"], "--max-new-tokens"),
            (["Once upon"], "give a prompt with --prompt"),
            ([], "./absent is not a folder"),
        ]:
            done = self.script("generate", *words, model="./absent")
            self.assert_refused((done.returncode, done.stderr), cause)

        self.save_gpt2()
        flags = ["--top-k=5", "--temperature=5", "--seed=1", "--window=99"]
        printed = self.assert_runs(self.program("generate", "score", *flags))
        self.assertIn("--window 99 is cut to the model's context of 64", printed)

    def test_verify_stays_in_float32_beside_a_task_in_bfloat16(self):
        self.save_gpt2()
        plain, beside = (
            run_tasks(self.folder, ["verify", "score"], IDS, 1, self.tensor, flags)
            for flags in [[], ["--bfloat16"]]
        )
        self.assertEqual(plain[0], beside[0])
        self.assertNotEqual(plain[1], beside[1])

    def test_files_as_people_save_them(self):
        self.save_gpt2()
        path = self.folder / "config.json"
        clean = path.read_text()
        path.write_text(clean, encoding="utf-8-sig", newline="\r\n")
        self.assertEqual(read_text(path), clean)
        self.write_json("tokenizer_config.json", model_max_length=float("inf"))  # not valid JSON
        self.assertIn("end token", self.assert_runs(self.program("score")))
        for content, cause in [
            (clean.encode("utf-16"), "UTF-8"),
            (clean.encode("utf-16-le"), "UTF-16"),
            (b"", "is empty"),
            (b"[]", "not a JSON object"),
        ]:
            path.write_bytes(content)
            self.assertRaisesRegex(InputError, f"config.json .*{cause}", read_json, path)
            self.assert_refused(self.program("score"), cause)

    def test_the_generation_config_is_obeyed_reported_or_refused(self):
        self.save(transformers.LlamaConfig(**LLAMA, eos_token_id=None))
        self.save_tokenizer()

        def expected():
            model = transformers.AutoModelForCausalLM.from_pretrained(self.folder)
            ids = model.generate(torch.tensor([[5, 7]]), max_new_tokens=32, do_sample=False)
            return ids[0].tolist()

        endless = expected()
        stops = [min(set(range(101)) - set(endless)), endless[6]]
        self.write_json("generation_config.json", eos_token_id=stops, do_sample=True, top_p=0.9)
        words = [f"w{i}" for i in expected()]
        self.assertLessEqual(len(words), 7)
        done = self.script("generate", "--prompt=w5 w7")
        self.assertEqual(done.stdout.split(), words)
        self.assertIn("settings (do_sample, top_p) are not used", done.stderr)

        self.write_json("generation_config.json", repetition_penalty=1.5)
        penalized = [f"w{i}" for i in expected()]
        self.assertNotEqual(penalized, [f"w{i}" for i in endless])
        self.assertEqual(self.script("generate", "--prompt=w5 w7").stdout.split(), penalized)

        self.write_json("generation_config.json", eos_token_id=stops, min_new_tokens=9)
        done = self.script("generate", "--prompt=w5 w7")
        self.assert_refused((done.returncode, done.stderr), "`min_new_tokens` is not supported")
        done = self.script("generate", "--prompt=w5 w7", "--ignore-generation-config")
        self.assertEqual(done.stdout.split(), words)

        (self.folder / "generation_config.json").unlink()
        self.edit_config(num_beams=4)
        with self.assertRaisesRegex(InputError, "config.json: `num_beams`"):
            generation_config.read_generation_config(self.folder, set())

    def test_every_key_of_transformers_generation_config_is_accounted_for(self):
        """So that a key which a later transformers adds is not ignored."""
        without_effect = """
            transformers_version use_cache cache_implementation cache_config compile_config
            disable_compile continuous_batching_config low_memory prefill_chunk_size
            output_attentions output_hidden_states output_scores output_logits renormalize_logits
            return_dict_in_generate bos_token_id pad_token_id decoder_start_token_id
            early_stopping length_penalty diversity_penalty
            is_assistant num_assistant_tokens num_assistant_tokens_schedule assistant_early_exit
            assistant_confidence_threshold assistant_lookbehind target_lookbehind
            prompt_lookup_num_tokens max_matching_ngram_size"""
        known = {
            "eos_token_id",
            "repetition_penalty",
            "stop_strings",
            *without_effect.split(),
            *generation_config.LENGTH_KEYS,
        }
        known |= {*generation_config.SAMPLING_KEYS, *generation_config.UNSUPPORTED_GENERATION_KEYS}
        keys = vars(transformers.GenerationConfig()).keys() - known
        self.assertEqual([key for key in keys if not key.startswith("_")], [])

    def test_the_tokenizer_config_is_obeyed_or_refused(self):
        tokenizer = tokenizers.ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(["a"], special_tokens=["<end>"], show_progress=False)
        tokenizer.save(str(self.folder / "tokenizer.json"))
        for config in [{}, {"split_special_tokens": True}, {"add_bos_token": True}]:
            self.write_json("tokenizer_config.json", bos_token="<end>", **config)
            expected = transformers.PreTrainedTokenizerFast.from_pretrained(self.folder)
            found = load_tokenizer(self.folder)
            self.assertEqual(found.encode("a<end>").ids, expected.encode("a<end>"))

        self.write_json("config.json", eos_token_id=9)
        self.write_json("generation_config.json", eos_token_id=[2, 7])
        self.write_json("special_tokens_map.json", eos_token={"content": "<end>"})
        self.assertEqual(stop_ids(self.folder, found), [0, 2, 7, 9])

        for key, value in [
            ("add_prefix_space", True),
            ("added_tokens_decoder", {"300": {"content": "<new>"}}),
            ("additional_special_tokens", ["<new>"]),
            ("auto_map", {"AutoTokenizer": ["custom.Tokenizer", None]}),
        ]:
            self.write_json("tokenizer_config.json", **{key: value})
            with self.assertRaisesRegex(InputError, key):
                load_tokenizer(self.folder, ["a<new>"])
        self.write_json("tokenizer_config.json", pad_token="<new>")
        load_tokenizer(self.folder, ["a"])

    def test_score_prints_a_huge_loss_and_names_a_nan(self):
        self.save(transformers.LlamaConfig(**LLAMA))
        self.save_tokenizer()
        text = self.folder / "text.txt"
        text.write_text("w1 w2 w3 w4")
        model = transformers.AutoModelForCausalLM.from_pretrained(self.folder)
        model.lm_head.weight.data *= 1000
        model.save_pretrained(self.folder)
        ids = torch.tensor([[1, 2, 3, 4]])
        expected = model(ids, labels=ids).loss.item()
        self.assertGreater(expected, 710)
        printed = self.script("score", "--text", text).stdout
        self.assertIn("perplexity above 1e308", printed)
        self.assertAlmostEqual(float(printed.split()[3].rstrip(",")) / expected, 1, delta=1e-5)

        model.lm_head.weight.data[1, 1] = torch.nan
        model.save_pretrained(self.folder)
        self.assert_refused(self.program("score"), "the loss is not finite")
        self.assert_refused(self.program("finetune"), "not finite, even before training")


if __name__ == "__main__":
    unittest.main()
