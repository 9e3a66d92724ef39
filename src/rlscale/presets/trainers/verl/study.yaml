# Three learning rates for GRPO, trained by verl 0.9. Fill in `hardware`, then check it with `rlscale plan FILE`.
format: 1

models: Qwen/Qwen2.5-0.5B-Instruct

environments:
  - name: gsm8k
    source: openai/gsm8k
    subset: main
    prompt: "{question}\n\nReason step by step, and put the final answer in \\boxed{}."
    verifier: math  # scores the checkpoints; training's reward is in verl_reward.py
    held_out: 500

recipes:
  - name: verl
    prompts_per_step: 32
    samples_per_prompt: 8
    max_new_tokens: 512
    options: {lr: 1e-6}
    command:
      - python
      - -m
      - verl.trainer.main_ppo
      - algorithm.adv_estimator=grpo
      - reward.custom_reward_function.path=verl_reward.py
      # The quotes are for Hydra, which would refuse a path with a comma or an equals sign.
      - data.train_files='{train_file}'
      - data.val_files='{train_file}'  # verl must load one, but here never samples from it
      - data.train_batch_size={prompts_per_step}
      - data.max_prompt_length=512
      - data.max_response_length={max_new_tokens}
      - data.seed={seed}
      - actor_rollout_ref.model.path='{model}'
      - actor_rollout_ref.actor.optim.lr={lr}
      - actor_rollout_ref.actor.ppo_mini_batch_size={prompts_per_step}  # one update a step
      - actor_rollout_ref.actor.use_dynamic_bsz=true
      # hf_model is what rlscale scores, and the rest is what verl resumes from.
      - actor_rollout_ref.actor.checkpoint.save_contents=[model,optimizer,extra,hf_model]
      - actor_rollout_ref.rollout.name=vllm
      - actor_rollout_ref.rollout.n={samples_per_prompt}
      - actor_rollout_ref.rollout.tensor_model_parallel_size=1
      - actor_rollout_ref.rollout.seed={seed}
      - trainer.nnodes={nodes}
      - trainer.n_gpus_per_node={devices}
      - trainer.default_local_dir='{folder}'
      - trainer.resume_mode=auto
      - trainer.save_freq=10
      # verl saves and exits here. If you make the learning rate decay, use {last_step} instead.
      - trainer.total_training_steps={until_step}
      - trainer.total_epochs=1000  # verl stops at whichever limit comes first
      - trainer.val_before_train=false
      - trainer.logger=[console]
      - hydra.run.dir='{folder}/hydra'

grid:
  recipes.options.lr: [1e-6, 3e-6, 1e-5]

# A step is one batch of prompts. Every checkpoint is kept, and this model's are about 8 GB each.
tiers: {unit: steps, budgets: [60, 120, 240]}

suites:
  - samples: 4

precision: bfloat16

budget: {money: 500}
prices: {gpu_hour: 2.5}

hardware:
  launcher: slurm
  gpu: H100  # for `plan`
  ranks: 8  # one node; for more, start a Ray cluster in `setup`
  slurm:
    partition: gpu
    time: "04:00:00"
    setup: ["source /path/to/verl/.venv/bin/activate"]
    options: ["--exclusive", "--mem=0"]  # verl starts Ray, which counts on all of the node's cores
