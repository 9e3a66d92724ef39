"""Train with TRL's GRPO. All that rlscale asks of a script is that it saves into one folder, and resumes from there."""

import argparse
import os
import re

import torch
from datasets import Dataset
from transformers.trainer_utils import get_last_checkpoint
from trl import GRPOConfig, GRPOTrainer


def last_number_is_right(completions: list[str | list[dict[str, str]]], answer: list[str], **_: object) -> list[float]:
    """Give 1 to each completion whose last number is the answer. Put your own reward here."""
    texts = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
    numbers = [re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", "")) for text in texts]
    return [float(found[-1:] == [gold]) for found, gold in zip(numbers, answer, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--model", "--train-file", "--folder"):
        parser.add_argument(flag, required=True)
    for flag in ("--seed", "--last-step", "--save-steps", "--prompts", "--samples", "--max-new-tokens"):
        parser.add_argument(flag, type=int, required=True)
    for flag in ("--lr", "--beta"):
        parser.add_argument(flag, type=float, required=True)
    args = parser.parse_args()

    has_gpu = torch.cuda.is_available()
    config = GRPOConfig(
        args.folder,
        seed=args.seed,
        # The schedule is laid over the whole run, wherever this start is stopped.
        max_steps=args.last_step,
        learning_rate=args.lr,
        beta=args.beta,
        per_device_train_batch_size=args.prompts * args.samples // int(os.environ.get("WORLD_SIZE", 1)),
        num_generations=args.samples,
        max_completion_length=args.max_new_tokens,
        save_steps=args.save_steps,
        logging_steps=1,
        use_cpu=not has_gpu,
        bf16=has_gpu,
        gradient_checkpointing=has_gpu,
        report_to=[],
        disable_tqdm=True,
    )
    problems = Dataset.from_parquet(args.train_file, columns=["prompt", "answer"])
    trainer = GRPOTrainer(args.model, last_number_is_right, config, problems)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.folder))


if __name__ == "__main__":
    main()
