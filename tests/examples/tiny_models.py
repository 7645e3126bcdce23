"""The language-model example against transformers, on tiny models that need no download."""

import json
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "scripts"))
import language_model  # noqa: E402
from compare_models import compare  # noqa: E402
from language_model import COMPANION_FILES, InputError, run_tasks  # noqa: E402

IDS = {"prompt": [5, 0, 100, 7, 31], "text": [(7 * i * i + 3 * i) % 101 for i in range(80)]}
SEQUENCE = ["--sequence-parallel"]
LLAMA = dict(
    vocab_size=101,
    hidden_size=24,
    intermediate_size=19,
    num_hidden_layers=2,
    num_attention_heads=6,
    num_key_value_heads=3,
    max_position_embeddings=64,
)


class TinyModels(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.tensor = self.layout("tensor: auto")
        self.mixed = self.layout("tensor: 2")

    def layout(self, sizes):
        path = self.folder / f"{sizes.split()[-1]}.yaml"
        path.write_text(f"parallel: {{{sizes}, share_gpus: true}}")
        return path

    def save(self, config, **options):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():  # so that no bias is 0, and no scale 1
            parameter.data += 0.2 * torch.randn_like(parameter)
        model.save_pretrained(self.folder, **options)

    def edit_config(self, **changes):
        path = self.folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    def save_gpt2(self):
        self.save(
            transformers.GPT2Config(
                vocab_size=101,
                n_positions=64,
                n_embd=20,
                n_layer=2,
                n_head=5,
                scale_attn_by_inverse_layer_idx=True,
                bos_token_id=None,
                eos_token_id=None,
            )
        )

    def write_json(self, name, **content):
        (self.folder / name).write_text(json.dumps(content))

    def copy_with(self, **changes):
        """A new model folder with the same files, and those changes to config.json."""
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for path in filter(Path.is_file, self.folder.iterdir()):
            shutil.copy(path, folder)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))
        return folder

    def program(self, *arguments, folder=None, ranks=1, ids=IDS):
        """Runs the C++ program, and returns its exit code and all that it printed."""
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "ids").write_text(json.dumps(ids))
            command = ["shardwise", "run", "-n", str(ranks), "--"] if ranks > 1 else []
            command += ["language_model", folder or self.folder, *arguments]
            command += ["--layout", self.tensor, "--input=ids", "--output=results"]
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    def save_tokenizer(self):
        words = tokenizers.models.WordLevel({f"w{i}": i for i in range(101)}, unk_token="w0")
        tokenizer = tokenizers.Tokenizer(words)
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        tokenizer.save(str(self.folder / "tokenizer.json"))

    def script(self, task, *options, model=None):
        command = [sys.executable, ROOT / "scripts/language_model.py", task, model or self.folder]
        command += ["--layout", self.tensor, *options]
        return subprocess.run(command, capture_output=True, text=True)

    def assert_runs(self, outcome):
        self.assertEqual(outcome[0], 0, outcome[1])
        return outcome[1]

    def assert_refused(self, outcome, cause):
        self.assertNotEqual(outcome[0], 0, outcome[1])
        self.assertIn(cause, outcome[1])

    def test_gpt2(self):
        self.save_gpt2()
        runs = [(1, self.tensor, []), (2, self.tensor, []), (3, self.tensor, SEQUENCE)]
        runs.append((4, self.mixed, [*SEQUENCE, "--recompute"]))
        self.assertTrue(compare(self.folder, IDS, runs))

    def test_a_layout_with_a_plan_is_refused(self):
        self.save_gpt2()
        self.tensor.write_text("parallel: {plan: {head: column}}")
        self.assert_refused(self.program("score"), "has a `plan`")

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
        self.edit_config(rope_parameters={"rope_type": "yarn"})
        refused = script("score", "--text", text)
        self.assertEqual(refused.returncode, 1)
        self.assertIn("the rope type `yarn` is not supported", refused.stderr)

    def test_without_a_prompt_generation_starts_from_the_begin_token(self):
        self.save(transformers.LlamaConfig(**LLAMA, bos_token_id=9, eos_token_id=None))
        self.save_tokenizer()
        model = transformers.AutoModelForCausalLM.from_pretrained(self.folder)
        expected = model.generate(max_new_tokens=32, do_sample=False)[0].tolist()
        self.assertEqual(self.script("generate").stdout.split(), [f"w{i}" for i in expected])
        self.write_json("generation_config.json")
        self.edit_config(bos_token_id=None)
        with self.assertRaisesRegex(InputError, "give --prompt"):
            language_model.begin_ids(self.folder)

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
        ]:
            with self.subTest(key):
                outcome = self.program("score", folder=self.copy_with(**{key: value}))
                self.assert_refused(outcome, f"`{key}`")

    def test_config_keys_that_an_option_overrides_are_reported_once(self):
        self.save_gpt2()
        self.edit_config(dtype=None, torch_dtype="float16", embd_pdrop=0)
        printed = self.assert_runs(self.program("finetune", "--steps=1", ranks=2))
        self.assertEqual(printed.count("`dtype` of float16 is not used"), 1)
        self.assertEqual(printed.count("dropout (attn_pdrop, resid_pdrop) is not used"), 1)

    def test_an_option_that_no_task_uses_is_named(self):
        for line in [
            "generate --checkpoint=X",
            "generate --temperature=5",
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
        # The model does not exist, so these come before the download.
        for name in ["--text", "--export"]:
            done = self.script("generate", "--prompt=a", name, "X", model="no/model")
            self.assert_refused((done.returncode, done.stderr), f"{name} has no effect")

        self.save_gpt2()
        flags = ["--top-k=5", "--temperature=5", "--seed=1", "--window=99"]
        printed = self.assert_runs(self.program("generate", "score", *flags))
        self.assertIn("--window 99 is cut to the model's context of 64", printed)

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

    def test_an_adapter_is_refused(self):
        (self.folder / "adapter_config.json").write_text("{}")
        self.assert_refused(self.program("score"), "adapter_config.json: adapters are not")
        self.assertIn("adapter_config.json: adapters", self.script("generate", "--prompt=a").stderr)

    def test_files_as_people_save_them(self):
        self.save_gpt2()
        path = self.folder / "config.json"
        clean = path.read_text()
        path.write_text(clean, encoding="utf-8-sig", newline="\r\n")
        self.assertEqual(language_model.read_text(path), clean)
        self.assert_runs(self.program("score"))
        for content, cause in [
            (clean.encode("utf-16"), "UTF-8"),
            (clean.encode("utf-16-le"), "UTF-16"),
            (b"", "is empty"),
            (b"[]", "not a JSON object"),
        ]:
            path.write_bytes(content)
            self.assertRaisesRegex(
                InputError, f"config.json .*{cause}", language_model.read_json, path
            )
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

        self.write_json("generation_config.json", eos_token_id=stops, repetition_penalty=1.2)
        done = self.script("generate", "--prompt=w5 w7")
        self.assert_refused((done.returncode, done.stderr), "`repetition_penalty` is not supported")
        done = self.script("generate", "--prompt=w5 w7", "--ignore-generation-config")
        self.assertEqual(done.stdout.split(), words)

        (self.folder / "generation_config.json").unlink()
        self.edit_config(num_beams=4)
        with self.assertRaisesRegex(InputError, "config.json: `num_beams`"):
            language_model.check_generation_config(self.folder)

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
        known = {"eos_token_id", *without_effect.split(), *language_model.LENGTH_KEYS}
        known |= {*language_model.SAMPLING_KEYS, *language_model.UNSUPPORTED_GENERATION_KEYS}
        keys = vars(transformers.GenerationConfig()).keys() - known
        self.assertEqual([key for key in keys if not key.startswith("_")], [])

    def test_the_tokenizer_config_is_obeyed_or_refused(self):
        tokenizer = tokenizers.ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(["a"], special_tokens=["<end>"], show_progress=False)
        tokenizer.save(str(self.folder / "tokenizer.json"))
        for config in [{}, {"split_special_tokens": True}, {"add_bos_token": True}]:
            self.write_json("tokenizer_config.json", bos_token="<end>", **config)
            expected = transformers.PreTrainedTokenizerFast.from_pretrained(self.folder)
            found = language_model.load_tokenizer(self.folder)
            self.assertEqual(found.encode("a<end>").ids, expected.encode("a<end>"))

        self.write_json("config.json", eos_token_id=9)
        self.write_json("generation_config.json", eos_token_id=[2, 7])
        self.write_json("special_tokens_map.json", eos_token={"content": "<end>"})
        self.assertEqual(language_model.stop_ids(self.folder, found), [0, 2, 7, 9])

        for key, value in [
            ("add_prefix_space", True),
            ("added_tokens_decoder", {"300": {"content": "<new>"}}),
            ("additional_special_tokens", ["<new>"]),
            ("auto_map", {"AutoTokenizer": ["custom.Tokenizer", None]}),
        ]:
            self.write_json("tokenizer_config.json", **{key: value})
            with self.assertRaisesRegex(InputError, key):
                language_model.load_tokenizer(self.folder, ["a<new>"])
        self.write_json("tokenizer_config.json", pad_token="<new>")
        language_model.load_tokenizer(self.folder, ["a"])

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
