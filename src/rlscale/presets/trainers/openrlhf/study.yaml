# Three learning rates for GRPO, trained by OpenRLHF 0.11. Fill in `hardware`, then check it with `rlscale plan FILE`.
format: 1

models: Qwen/Qwen2.5-0.5B-Instruct

environments:
  - name: gsm8k
    source: openai/gsm8k
    subset: main
    prompt: "{question}\n\nReason step by step, and put the final answer in \\boxed{}."
    verifier: math  # scores the checkpoints; training's reward is in openrlhf_reward.py
    held_out: 500

recipes:
  - name: openrlhf
    prompts_per_step: 32
    samples_per_prompt: 8
    max_new_tokens: 512
    options:
      lr: 1e-6
      samples_per_update: 256  # prompts_per_step times samples_per_prompt gives one update a step
    command:
      - python
      - -m
      - openrlhf.cli.train_ppo_ray
      - --algo.advantage.estimator=group_norm  # GRPO
      - --algo.kl.init_coef=0
      - --reward.remote_url=openrlhf_reward.py
      - --data.prompt_dataset={train_file}
      - --data.input_key=prompt
      - --data.label_key=answer
      - --data.apply_chat_template
      - --data.max_len=2048  # the prompt and the answer together
      - --rollout.batch_size={prompts_per_step}
      - --rollout.n_samples_per_prompt={samples_per_prompt}
      - --rollout.max_new_tokens={max_new_tokens}
      - --actor.model_name_or_path={model}
      - --actor.adam.lr={lr}
      - --actor.lr_scheduler=constant  # any other would stretch over all the episodes below
      - --actor.gradient_checkpointing_enable
      - --actor.num_gpus_per_node={devices}
      - --train.batch_size={samples_per_update}
      - --train.dynamic_batch_enable
      - --train.seed={seed}
      - --train.num_episodes=1000  # OpenRLHF has no limit in steps, so rlscale stops it at each tier's end
      - --train.colocate_all
      - --vllm.num_engines={devices}
      - --vllm.gpu_memory_utilization=0.6
      - --vllm.enforce_eager
      - --vllm.enable_sleep
      - --ds.enable_sleep
      - --ds.zero_stage=3
      - --ds.packing_samples
      - --ckpt.path={folder}
      - --ckpt.output_dir={folder}/final
      - --ckpt.save_steps=10
      - --ckpt.save_hf  # what rlscale scores; these are all kept, but only the last three to resume from
      - --ckpt.load_enable

grid:
  recipes.options.lr: [1e-6, 3e-6, 1e-5]

# A step is one batch of prompts. End each tier at a multiple of ckpt.save_steps.
tiers: {unit: steps, budgets: [60, 120, 240]}

suites:
  - samples: 4

precision: bfloat16

budget: {money: 500}
prices: {gpu_hour: 2.5}

hardware:
  launcher: slurm
  gpu: H100  # for `plan`
  ranks: 8  # this command is for one node
  slurm:
    partition: gpu
    time: "04:00:00"
    setup: ["source /path/to/OpenRLHF/.venv/bin/activate"]
    options: ["--exclusive", "--mem=0"]  # OpenRLHF starts Ray, which counts on all of the node's cores
