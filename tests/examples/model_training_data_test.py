"""Fine-tuning on JSON Lines: the loss, the batches and rates, stopping and resuming, and memory."""

import json
import math
import random
import signal
import subprocess
import sys
import unittest

import torch
import transformers
from tiny_models import LLAMA, ROOT, TinyModels

from lm.data import Encoder, read_examples
from lm.folder import InputError
from lm.tokenizer import load_tokenizer

# A turn is w1 (user) or w2 (assistant), its text, the end token w3, and w4.
TEMPLATE = (
    "{% for m in messages %}w{{ 2 if m.role == 'assistant' else 1 }} {{ m.content }} w3 w4 "
    "{% endfor %}{% if add_generation_prompt %}w2 {% endif %}"
)


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [dict(role=r, content=t) for r, t in zip(roles, texts, strict=False)]}


class TrainingData(TinyModels):
    def setUp(self):
        super().setUp()
        self.save(transformers.LlamaConfig(**LLAMA, eos_token_id=3))
        self.save_tokenizer()
        (self.folder / "chat_template.jinja").write_text(TEMPLATE)
        self.data, self.log = self.folder / "data.jsonl", self.folder / "log.jsonl"
        draw = random.Random(0)
        words = lambda: " ".join(f"w{draw.randrange(5, 20)}" for _ in range(draw.randrange(1, 9)))  # noqa: E731
        self.items = [chat(words(), words()) for _ in range(9)]
        self.items += [chat(words(), words(), words(), words()), {"text": words(), "id": 7}]
        self.write(self.items)

    def write(self, items):
        self.data.write_text("".join(json.dumps(item) + "\n" for item in items))

    def finetune(self, *flags):
        done = self.script("finetune", f"--data={self.data}", f"--log={self.log}", *flags)
        return done.returncode, done.stdout + done.stderr

    def logged(self, key):
        entries = map(json.loads, self.log.read_text().splitlines())
        return [entry[key] for entry in entries if key in entry]

    def encoder(self):
        return Encoder(self.folder, load_tokenizer(self.folder))

    def test_only_the_assistants_turns_and_their_end_tokens_are_learned(self):
        messages = chat("w10", "w11 w12", "w11", "w13", "w14")["messages"]
        expected = [~1, ~10, ~3, ~4, ~2, 11, 12, 3, ~4, ~1, ~11, ~3, ~4, ~2, 13, 3]
        self.assertEqual(self.encoder().encode_chat(messages), expected)
        self.assertEqual(self.encoder().encode_text("w9 w8"), [9, 8, 3])
        # As Qwen3's, this one writes more into the last reply than into the earlier ones.
        thinking = "{% if loop.last and m.role == 'assistant' %}w50 {% endif %}{{ m.content }}"
        (self.folder / "chat_template.jinja").write_text(
            TEMPLATE.replace("{{ m.content }}", thinking)
        )
        self.assertEqual(self.encoder().encode_chat(messages[:4]), [*expected[:-2], 50, 13, 3])

    def test_a_bad_line_is_named_by_its_number(self):
        for line, cause in [
            ("{'text': 'a'}", "not JSON"),
            ('{"prompt": "a"}', "each line must be"),
            ('{"text": ""}', "not empty"),
            (json.dumps(chat("w5", "w6") | {"system": "w7"}), "move `system`"),
            ('{"text": "\\ud800"}', "surrogate"),
            (json.dumps(chat("w5")), "no reply"),
            ('{"messages": [{"role": "human", "content": "a"}]}', '"human"'),
            ('{"messages": [{"role": "user", "content": ["a"]}]}', "a string"),
        ]:
            self.data.write_text(f'{{"text": "w5"}}\r\n\r\n{line}\r\n', encoding="utf-8-sig")
            with self.assertRaisesRegex(InputError, f"data.jsonl:3: .*{cause}"):
                read_examples(self.data)
        self.write([chat("w5 " * 10, "w6"), chat("w5 " * 20, "w6")])
        self.assert_refused(self.finetune("--window=12"), "line 2 of --data is a chat of 25 tokens")

    def test_micro_batches_give_the_token_mean_of_stock_training(self):
        flags = ["--no-shuffle", "--epochs=2", "--batch=5", "--micro-batch=2", "--warmup=2"]
        flags += ["--schedule=cosine", "--learning-rate=0.01", "--weight-decay=0.1"]
        self.assert_runs(self.finetune(*flags, f"--layout={self.layout('zero: 3')}"))
        rates = [0.005, 0.01] + [0.005 * (1 + math.cos(math.pi * i / 4)) for i in range(4)]
        torch.testing.assert_close(self.logged("learning_rate"), rates)

        model = transformers.AutoModelForCausalLM.from_pretrained(self.folder)
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
        encoder, losses = self.encoder(), []
        rows = [encoder.encode_chat(item["messages"]) for item in self.items[:-1]]
        rows = [torch.tensor(row) for row in [*rows, encoder.encode_text(self.items[-1]["text"])]]
        for rate, batch in zip(rates, [rows[:5], rows[5:10], rows[10:]] * 2, strict=True):
            logits = torch.cat([model(row.maximum(~row)[None, :-1]).logits[0] for row in batch])
            targets = torch.cat([row.masked_fill(row < 0, -100)[1:] for row in batch])
            losses.append(torch.nn.functional.cross_entropy(logits, targets))
            losses[-1].backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(
            torch.tensor(self.logged("loss")), torch.stack(losses), rtol=0, atol=1e-4
        )

    def test_ctrl_c_saves_and_the_run_goes_on_as_it_would_have(self):
        flags = ["--lora=2", "--int8", "--epochs=40", "--batch=2", "--validation=0.2", "--seed=3"]
        flags += ["--schedule=linear", "--learning-rate=0.003"]
        self.assert_runs(self.finetune(*flags, "-n", "1"))
        expected = {key: self.logged(key) for key in ["step", "loss", "validation_loss", "tokens"]}
        self.assertLess(expected["validation_loss"][-1], expected["validation_loss"][0])
        self.assertNotEqual(expected["tokens"][:5], expected["tokens"][5:10])

        command = [sys.executable, ROOT / "scripts/language_model.py", "finetune", self.folder]
        command += [f"--data={self.data}", f"--layout={self.tensor}", "--plot=loss.png", *flags]
        with subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE, text=True) as job:
            next(line for line in job.stdout if "step 1 " in line)
            job.send_signal(signal.SIGINT)
            self.assertIn("--checkpoint finetune-checkpoint", job.stdout.read())
        self.assertEqual(job.returncode, 130)
        self.assertTrue((self.folder / "loss.png").read_bytes().startswith(b"\x89PNG"))

        flags += [f"--checkpoint={self.folder / 'finetune-checkpoint'}"]
        self.assert_refused(self.finetune(*flags, "--warmup=3"), "--schedule linear over 200 steps")
        flags += [f"--layout={self.layout('zero: 2')}", f"--export={self.folder / 'tuned'}"]
        self.assertIn("resuming after step", self.assert_runs(self.finetune(*flags)))
        for key, values in expected.items():
            torch.testing.assert_close(self.logged(key), values, rtol=0, atol=1e-3)
        generated = self.script("generate", "--prompt=w1 w5", model=self.folder / "tuned")
        self.assertEqual(generated.returncode, 0, generated.stderr)

    def test_a_model_that_cannot_fit_is_refused_before_it_is_loaded(self):
        self.edit_config(
            hidden_size=4096, intermediate_size=11008, num_hidden_layers=32, head_dim=682
        )
        refusal = self.program("finetune", "--memory=12GB")
        self.assert_refused(refusal, "--lora 16 --int8: ")
        self.assertNotIn("--recompute:", refusal[1])
        self.assert_refused(self.program("finetune", "--memory=1.5GiB"), "No options would fit")
        self.assert_refused(self.program("finetune", "--memory=8"), "unit")
        self.log.write_text("my notes")
        self.assert_refused(self.finetune(), "something other than a log")
        self.assertEqual(self.log.read_text(), "my notes")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    unittest.main()
