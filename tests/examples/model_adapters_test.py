"""Adapters go both ways between the language-model example and PEFT, with equal logits."""

import json
import unittest

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import IDS, LLAMA, TinyModels

from lm.job import run_tasks

TEXT = torch.tensor([IDS["text"][:20]])
PHI3 = LLAMA | dict(pad_token_id=0, bos_token_id=1, eos_token_id=2)


class ModelAdapters(TinyModels):
    def our_logits(self, folder, ranks):
        path = self.folder / "logits.pt"
        run_tasks(folder, ["score"], IDS, ranks, self.tensor, ["--window=20", f"--logits={path}"])
        return torch.load(path)

    def base(self):
        return transformers.AutoModelForCausalLM.from_pretrained(self.folder)

    def save_adapter(self, **settings):
        """PEFT's, with no B left at zero. Returns its folder and its logits."""
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)
        model = peft.get_peft_model(self.base(), config).eval()
        model.save_pretrained(self.folder / "adapter")
        return self.folder / "adapter", model(TEXT).logits[0]

    def test_we_load_what_peft_saves(self):
        self.save(transformers.LlamaConfig(**LLAMA))
        for ranks, settings in [
            (2, dict(r=4, lora_alpha=8, use_rslora=True, lora_dropout=0.1)),
            (3, dict(target_modules="all-linear", exclude_modules=["k_proj"], r=2,
                rank_pattern={"v_proj": 5, r"1\.mlp\.up_proj": 1}, alpha_pattern={"o_proj": 2})),
            (1, dict(target_modules=r".*\.1\..*(k|gate)_proj|lm_head", r=3)),
            (1, dict(target_modules=["down_proj"], layers_to_transform=1, layers_pattern="layers")),
        ]:  # fmt: skip
            with self.subTest(settings):
                folder, expected = self.save_adapter(**settings)
                torch.testing.assert_close(
                    self.our_logits(folder, ranks), expected, rtol=0, atol=1e-4
                )

    def test_peft_loads_what_we_train_and_transformers_what_we_merge(self):
        saves = [self.save_gpt2, lambda: self.save(transformers.Phi3Config(**PHI3))]
        for index, save in enumerate(
            [*saves, lambda: self.save(transformers.LlamaConfig(**LLAMA))]
        ):
            save()
            tuned = self.folder / f"tuned{index}"
            flags = ["--lora=3", "--lora-alpha=5", "--learning-rate=0.05", "--window=9"]
            self.assert_runs(self.program("finetune", *flags, f"--export={tuned}", ranks=2))
            expected = peft.AutoPeftModelForCausalLM.from_pretrained(tuned).eval()(TEXT).logits[0]
            self.assertGreater((expected - self.base()(TEXT).logits[0]).abs().max(), 0.1)
            torch.testing.assert_close(self.our_logits(tuned, 1), expected, rtol=0, atol=1e-4)
        flags = ["--learning-rate=0", "--steps=1", "--merge", f"--export={self.folder / 'merged'}"]
        self.assert_runs(self.program("finetune", *flags, folder=tuned, ranks=2))
        merged = transformers.AutoModelForCausalLM.from_pretrained(self.folder / "merged")
        torch.testing.assert_close(merged(TEXT).logits[0], expected, rtol=0, atol=1e-4)

    def test_a_merge_into_a_tied_head_is_refused_before_training(self):
        self.save(transformers.LlamaConfig(**LLAMA, tie_word_embeddings=True))
        tuned, lora = self.folder / "tuned", ["--lora=2", "--lora-targets=lm_head"]
        self.assert_runs(self.program("finetune", *lora, "--steps=1", f"--export={tuned}"))
        for folder, flags in [(self.folder, lora), (tuned, [])]:
            merge = ["--merge", f"--export={self.folder / 'merged'}"]
            outcome = self.program("finetune", *flags, *merge, folder=folder)
            self.assert_refused(outcome, "lm_head is tied")
            self.assertNotIn("steps:", outcome[1])

    def test_what_is_not_built_is_refused_by_name(self):
        self.save(transformers.LlamaConfig(**LLAMA))
        folder, _ = self.save_adapter(target_modules=["q_proj", "lm_head"])
        path = folder / "adapter_config.json"
        good = json.loads(path.read_text())
        for changes, cause in [
            (dict(use_dora=True), "`use_dora`"),
            (dict(bias="all"), "`bias`"),
            (dict(modules_to_save=["norm"]), "`modules_to_save`"),
            (dict(init_lora_weights="pissa"), "pissa"),
            (dict(peft_type="IA3"), "IA3"),
            (dict(a_later_feature=1), "`a_later_feature`"),
            (dict(r=4), "[4, 24]"),
            (dict(target_modules=["q_proj", "v_proj"]), "v_proj.lora_A.weight` is missing"),
            (dict(target_modules="(q"), "regular expression"),
            (dict(base_model_name_or_path="not/here"), "`not/here` is not a folder"),
        ]:
            path.write_text(json.dumps(good | changes))
            self.assert_refused(self.program("score", folder=folder), cause)
        path.write_text(json.dumps(good))
        tensors = load_file(folder / "adapter_model.safetensors")
        tensors["base_model.model.lm_head.base_layer.weight"] += 1
        save_file(tensors, folder / "adapter_model.safetensors")
        self.assert_refused(self.program("score", folder=folder), "is not the model's own")
        self.save_adapter(target_modules=["q_proj", "embed_tokens"])
        self.assert_refused(self.program("score", folder=folder), "embed_tokens")
        self.assert_refused(self.program("finetune", "--lora=2", folder=folder), "leave out --lora")
        self.assert_refused(self.program("finetune", "--int8"), "needs --lora")
        self.assert_refused(self.program("finetune", "--lora=2", "--lora-targets=qproj"), "q_proj")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    unittest.main()
