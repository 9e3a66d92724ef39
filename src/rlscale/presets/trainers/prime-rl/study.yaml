# Three learning rates for GRPO, trained by prime-rl. Fill in `hardware`, then check it with `rlscale plan FILE`.
# The flags are those of prime-rl's main branch in August 2026. Version 0.8.0 has others.
format: 1

models: Qwen/Qwen2.5-0.5B-Instruct

environments:
  - name: gsm8k
    source: openai/gsm8k
    subset: main
    prompt: "{question}\n\nReason step by step, and put the final answer in \\boxed{}."
    verifier: math  # scores the checkpoints; training's reward is in prime_rl_tasks.py
    held_out: 500

recipes:
  - name: prime-rl
    prompts_per_step: 32
    samples_per_prompt: 8
    max_new_tokens: 512
    options:
      lr: 1e-6
      training_devices: 4  # these two share out the node's GPUs
      sampling_devices: 4
    command: [
      python, prime_rl_start.py,
      --tasks, prime_rl_tasks.py,
      --train-file, "{train_file}",
      --folder, "{folder}",
      --seed, "{seed}",
      --prompts-per-step, "{prompts_per_step}",
      --samples-per-prompt, "{samples_per_prompt}",
      --until-step, "{until_step}",  # prime-rl saves and exits here, so keep its learning rate constant
      # The rest go to prime-rl's `rl` as they are.
      --model.name, "{model}",
      --seq-len, "2048",  # the prompt and the answer together
      --trainer.optim.lr, "{lr}",
      --orchestrator.train.sampling.max-completion-tokens, "{max_new_tokens}",
      --orchestrator.renderer.name, default,  # the model's own chat template, as `auto` refuses a local folder
      --inference.vllm.seed, "{seed}",
      --inference.vllm.data-parallel-size, "{sampling_devices}",
      --deployment.gpus-per-node, "{devices}",
      --deployment.num-train-gpus, "{training_devices}",
      --deployment.num-infer-gpus, "{sampling_devices}",
      --ckpt.interval, "10",
    ]
    merge: [python, prime_rl_merge.py, "{checkpoint}"]  # prime-rl saves only shards

grid:
  recipes.options.lr: [1e-6, 3e-6, 1e-5]

# A step is one update. Every checkpoint is kept, and this model's are about 7 GB each.
tiers: {unit: steps, budgets: [60, 120, 240]}

suites:
  - samples: 4

precision: bfloat16

budget: {money: 500}
prices: {gpu_hour: 2.5}

hardware:
  launcher: slurm
  gpu: H100  # for `plan`
  ranks: 8  # one node only; on more, prime-rl submits a Slurm job of its own
  slurm:
    partition: gpu
    time: "04:00:00"
    setup: ["source /path/to/prime-rl/.venv/bin/activate"]
    options: ["--exclusive", "--mem=0"]  # prime-rl listens on fixed ports, so two arms cannot share a node
