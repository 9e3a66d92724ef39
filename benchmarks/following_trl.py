"""A real TRL run on SmolLM2-135M, scored while it trains and beside plain `generate`; then one made to collapse.

python benchmarks/following_trl.py FOLDER [full] [lora] [collapse]
"""

import json
import random
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import rlscale

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS, SAMPLES, HELD_OUT, WRECKED_AT = 16, 4, 64, 16
SUMS = [
    {"question": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in product(range(10, 50), repeat=2) if a <= b
]
random.Random(0).shuffle(SUMS)
STUDY = f"""
models: {MODEL}
environments: [{{source: train.jsonl, verifier: last_number, held_out: 0}}]
recipes: [{{max_new_tokens: {NEW_TOKENS}}}]
tiers: {{unit: steps, budgets: [6, 12, 24]}}
suites: [{{name: sums, data: test.jsonl, samples: {SAMPLES}}}]
hardware: {{sampling_batch: 64}}
"""


class Wreck(TrainerCallback):
    """Has the optimizer climb the loss from some step on, so that the policy itself unlearns."""

    def on_step_end(self, args, state, control, optimizer, **_):
        for group in optimizer.param_groups if state.global_step == WRECKED_AT else ():
            group["maximize"] = True


def as_chat(row: dict) -> list[dict]:
    return [{"role": "user", "content": row["question"]}]


def accuracy(completions: list, answer: list[str], **_: object) -> list[float]:
    words = ("".join(c if c.isdigit() else " " for c in each[0]["content"]).split() for each in completions)
    return [float(found[-1:] == [gold]) for found, gold in zip(words, answer, strict=True)]


def train(folder: Path, kind: str) -> None:
    saving = {"save_steps": 4, "save_total_limit": 3, "save_only_model": True, "max_steps": 28}
    config = GRPOConfig(
        str(folder / kind),
        learning_rate=3e-4 if kind == "lora" else 1e-5,
        lr_scheduler_type="constant",
        per_device_train_batch_size=32,
        num_generations=8,
        max_completion_length=NEW_TOKENS,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        report_to=[],
        **({"save_strategy": "no", "max_steps": 60} if kind == "collapse" else saving),
    )
    rows = Dataset.from_list([{"prompt": as_chat(row), "answer": row["answer"]} for row in SUMS[HELD_OUT:]])
    lora = (
        LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM") if kind == "lora" else None
    )
    trainer = GRPOTrainer(MODEL, accuracy, config, rows, callbacks=[Wreck()] * (kind == "collapse"), peft_config=lora)
    rlscale.ForecastCallback(stop=True).attach(trainer)
    trainer.train()
    trainer.save_state()


def score_by_generate(folder: Path, checkpoint: Path) -> float:
    kind = AutoPeftModelForCausalLM if (checkpoint / "adapter_config.json").exists() else AutoModelForCausalLM
    model, tokenizer = (
        kind.from_pretrained(checkpoint, dtype=torch.float32).eval(),
        AutoTokenizer.from_pretrained(MODEL),
    )
    torch.manual_seed(0)
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "num_return_sequences": SAMPLES}
    with (folder / "responses.jsonl").open("w") as file:
        for row in SUMS[:HELD_OUT]:
            prompt = tokenizer.apply_chat_template(as_chat(row), add_generation_prompt=True, return_tensors="pt")
            tokens = model.generate(**prompt, max_new_tokens=NEW_TOKENS, **sampling)[:, prompt["input_ids"].shape[1] :]
            for text in tokenizer.batch_decode(tokens, skip_special_tokens=True):
                print(json.dumps({"response": text, "gold": row["answer"]}), file=file)
    rewards = rlscale.grade(folder / "responses.jsonl", "last_number").rewards
    return sum(rewards) / len(rewards)


def follow(folder: Path, kind: str, trainer: subprocess.Popen) -> None:
    command = [sys.executable, "-m", "rlscale", "evaluate", folder / kind, "--study", folder / "sums.yaml", "--json"]
    is_training, scored = True, [0]
    while is_training:
        is_training = trainer.poll() is None
        saved = [int(path.name.partition("-")[2]) for path in (folder / kind).glob("checkpoint-*")]
        if max(saved, default=0) <= scored[-1]:
            time.sleep(1)
            continue
        result = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
        [arm] = (each for each in result["arms"] if f"external-{kind}" in each["name"])
        scored = [point["step"] for point in arm["curve"]]
        print(f"{kind}: scored {scored}, while the trainer {'runs' if trainer.poll() is None else 'has ended'}")
    print(arm["answer"])
    for point in arm["curve"][-2:]:
        plain = score_by_generate(folder, folder / kind / f"checkpoint-{point['step']}")
        ours = f"{point['score']:.3f} ({point['low']:.3f} to {point['high']:.3f})"
        print(f"{kind}, step {point['step']}: rlscale {ours}, generate {plain:.3f}", flush=True)


def main(folder: Path, kinds: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "sums.yaml").write_text(STUDY)
    for name, rows in (("test", SUMS[:HELD_OUT]), ("train", SUMS[HELD_OUT:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for kind in kinds:
        with (folder / f"{kind}.log").open("w") as log:
            trainer = subprocess.Popen([sys.executable, __file__, folder, "--train", kind], stdout=log, stderr=log)
        if kind != "collapse":
            follow(folder, kind, trainer)
        assert trainer.wait() == 0
        state = json.loads((folder / kind / "trainer_state.json").read_text())
        rewards = [round(line["reward"], 2) for line in state["log_history"] if "reward" in line]
        print(
            f"{kind}: ended at step {state['global_step']} of {state['max_steps']}, with rewards {rewards}", flush=True
        )


if __name__ == "__main__":
    if "--train" in sys.argv:
        train(Path(sys.argv[1]), sys.argv[-1])
    else:
        main(Path(sys.argv[1]).resolve(), sys.argv[2:] or ["full", "lora", "collapse"])
