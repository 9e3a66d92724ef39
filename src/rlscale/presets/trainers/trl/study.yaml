# Six recipes, trained by TRL in train_trl.py. As it stands it runs on a laptop, once you have run `pip install trl`.
format: 1

models: scratch  # or a name on the Hub, such as Qwen/Qwen2.5-0.5B-Instruct

environments:
  - source: generator:largest_digit
    verifier: last_number  # scores the checkpoints; training's reward is in train_trl.py
    held_out: 256

recipes:
  - name: trl
    prompts_per_step: 16
    samples_per_prompt: 8
    max_new_tokens: 1
    options: {lr: 1e-3, beta: 0}
    # For several GPUs, begin with: accelerate, launch, --num_processes, "{devices}", train_trl.py
    command: [
      python, train_trl.py,
      --model, "{model}",
      --train-file, "{train_file}",
      --folder, "{folder}",
      --seed, "{seed}",
      --last-step, "{last_step}",
      --save-steps, "4",  # each tier should end at a multiple of this
      --prompts, "{prompts_per_step}",
      --samples, "{samples_per_prompt}",
      --max-new-tokens, "{max_new_tokens}",
      --lr, "{lr}",
      --beta, "{beta}",
    ]

grid:
  recipes.options.lr: [1e-5, 3e-4, 3e-3]
  recipes.options.beta: [0, 0.05]

tiers: {unit: steps, budgets: [32, 96, 256]}

checkpoints: {first_step: 4, per_doubling: 2}

suites:
  - samples: 8

# The price is made up.
budget: {money: 0.5}
prices: {gpu_hour: 2.5}

hardware:
  device: cpu  # for GPUs, replace this with the kind that you have, as in `gpu: H100`
  launcher: local  # or slurm
  parallel_arms: 2
  sampling_batch: 1024
  # slurm: {partition: gpu, time: "04:00:00", setup: ["source .venv/bin/activate"]}
