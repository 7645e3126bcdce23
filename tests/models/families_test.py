"""Tiny random models of every family, with uncommon settings, give the answers of transformers."""

import json
import subprocess
import tempfile
import unittest
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file

SHAPE = dict(
    vocab_size=101,
    hidden_size=24,
    intermediate_size=19,
    num_hidden_layers=3,
    num_attention_heads=6,
    num_key_value_heads=3,
    max_position_embeddings=64,
    pad_token_id=5,
    bos_token_id=1,
    eos_token_id=2,
)
IDS = [[(7 * i * i + 3 * i + row) % 101 for i in range(13)] for row in (5, 40)]
TARGETS = [[-100 if token % 4 == 0 else (3 * token) % 101 for token in row] for row in IDS]
TARGETS[0][-1] = TARGETS[1][-1] = 8  # so that no token is padding
PROMPTS = [IDS[0][:1], IDS[1][:3], IDS[1]]
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=16, beta_fast=2)
LONGROPE = dict(short_factor=[1.0, 1.5], long_factor=[3.0, 7.0])
ABSENT = object()
JOBS = ["1-1", "2-1", "3-1", "4-1", "4-2"]  # the ranks, and those that split the context

# Each has a model type, what it is built with, and then edits of its config.json to older forms.
MODELS = {
    "gpt2": ("gpt2", dict(vocab_size=101, n_embd=20, n_layer=2, n_head=5, n_inner=7,
        activation_function="gelu", scale_attn_weights=False, tie_word_embeddings=False,
        bos_token_id=1, eos_token_id=2), {}),
    "llama": ("llama", SHAPE | dict(head_dim=8, num_key_value_heads=1, mlp_bias=True,
        hidden_act="relu",
        rope_parameters=dict(rope_type="linear", factor=3.0, rope_theta=70)), {}),
    "qwen2": ("qwen2", SHAPE | dict(use_sliding_window=True, sliding_window=4, max_window_layers=1,
        tie_word_embeddings=True), dict(layer_types=ABSENT)),
    "qwen2 without its window": ("qwen2", SHAPE | dict(num_key_value_heads=2),
        dict(sliding_window=2, max_window_layers=0, layer_types=ABSENT, rope_parameters=ABSENT,
            rope_theta=300, rope_scaling=YARN)),
    "qwen3": ("qwen3", SHAPE | dict(head_dim=16, attention_bias=True, use_sliding_window=True,
        sliding_window=3, layer_types=["sliding_attention", "full_attention", "sliding_attention"],
        rope_parameters=YARN | dict(rope_theta=100, truncate=False)), {}),
    "mistral": ("mistral", SHAPE | dict(head_dim=6, sliding_window=5), {}),
    "gemma3": ("gemma3_text", SHAPE | dict(head_dim=8, sliding_window=4, query_pre_attn_scalar=5,
        final_logit_softcapping=2.0, attention_bias=True),
        dict(layer_types=ABSENT, rope_parameters=ABSENT, tie_word_embeddings=ABSENT,
            sliding_window_pattern=2, rope_theta=500, rope_local_base_freq=20,
            rope_scaling=dict(rope_type="linear", factor=8.0))),
    "gemma3 by layer type": ("gemma3_text", SHAPE | dict(head_dim=4, num_key_value_heads=1,
        num_attention_heads=2, sliding_window=6, tie_word_embeddings=False,
        layer_types=["full_attention", "sliding_attention", "sliding_attention"]), {}),
    "phi3": ("phi3", SHAPE | dict(hidden_size=48, sliding_window=7, partial_rotary_factor=0.5),
        dict(rope_parameters=ABSENT, partial_rotary_factor=0.5, original_max_position_embeddings=8,
            rope_scaling=LONGROPE | dict(type="longrope"))),
    "mixtral": ("mixtral", SHAPE | dict(num_local_experts=3, sliding_window=6,
        output_router_logits=True, router_aux_loss_coef=0.5),
        dict(rope_parameters=ABSENT, rms_norm_eps=ABSENT, num_experts_per_tok=ABSENT)),
    "qwen3_moe": ("qwen3_moe", SHAPE | dict(num_experts=5, num_experts_per_tok=3,
        moe_intermediate_size=7, mlp_only_layers=[1], attention_bias=True),
        dict(norm_topk_prob=ABSENT, sliding_window=2)),
    "qwen3_moe in every other layer": ("qwen3_moe", SHAPE | dict(num_experts=6, head_dim=8,
        num_experts_per_tok=2, moe_intermediate_size=5, decoder_sparse_step=2, norm_topk_prob=True,
        use_sliding_window=True, sliding_window=4), dict(num_local_experts=ABSENT, num_experts=6)),
}  # fmt: skip


def save_model(folder, model_type, settings, edits):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():  # so that no bias is 0, and no scale 1
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | edits
    config = {key: value for key, value in config.items() if value is not ABSENT}
    (folder / "config.json").write_text(json.dumps(config))


def name_three_end_tokens(folder):
    """config.json has 2, the generation config 7, and the tokenizer 9."""
    (folder / "generation_config.json").write_text('{"eos_token_id": [7]}')
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(9)}))
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": {"content": "<end>"}}')


def greedy(model, ids):
    """Without a cache, so that no fault of transformers' own can hide one of ours."""
    for _ in range(12):
        ids = [*ids, int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax())]
    return ids[-12:]


class Families(unittest.TestCase):
    def test_logits_loss_gradients_and_text_on_one_to_four_ranks(self):
        root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for name, recipe in MODELS.items():
            save_model(root / name, *recipe)
            name_three_end_tokens(root / name)
        (root / "ids.json").write_text(json.dumps(dict(ids=IDS, targets=TARGETS, prompts=PROMPTS)))
        for job in JOBS:
            ranks, context = job.split("-")
            launcher = ["shardwise", "run", "-n", ranks, "--no-bind", "--"]
            subprocess.run([*launcher, "answer_for_folders", root, context], check=True)
        for name in MODELS:
            with self.subTest(name):
                self.compare(root / name)

    def compare(self, folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, experts_implementation="eager"
        )
        output = model(
            torch.tensor(IDS), labels=torch.tensor(IDS), shift_labels=torch.tensor(TARGETS)
        )
        logits, loss = output.logits, output.loss
        loss.backward()
        with torch.no_grad():
            texts = [greedy(model, prompt) for prompt in PROMPTS]
            float_loss = model(torch.tensor(IDS), labels=torch.tensor(IDS)).loss.item()
        for parameter in model.parameters():  # so that they get the names that files have
            parameter.data = parameter.grad
        model.save_pretrained(folder / "gradients")
        gradients = load_file(folder / "gradients/model.safetensors")
        for job in JOBS:
            found = json.loads((folder / job / "answers.json").read_text())
            torch.testing.assert_close(
                torch.tensor(found["logits"]), logits.flatten(), rtol=0, atol=1e-4
            )
            self.assertAlmostEqual(found["loss"], loss.item(), delta=1e-5)
            self.assertEqual(found["texts"], texts)
            self.assertEqual(found["end_tokens"], [2, 7, 9])
            self.assertEqual(*found["int8_losses"])
            self.assertAlmostEqual(found["int8_losses"][0], float_loss, delta=0.03)
            files = (folder / job).glob("*.safetensors")
            ours = {name: value for file in files for name, value in load_file(file).items()}
            torch.testing.assert_close(ours, gradients, rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    unittest.main()
