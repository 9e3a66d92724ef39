# How to split a fixed amount of compute: few rollouts for each prompt and many steps, or many rollouts and few steps?
name: split

models: scratch

environments:
  - source: generator:largest_digit
    verifier: last_number
    held_out: 256

recipes:
  - {lr: 3e-4, max_new_tokens: 1, kl: 0}

grid:
  recipes.samples_per_prompt: [4, 64]
  recipes.prompts_per_step: [16, 32]

seeds: [0, 1]

# Tiers in FLOPs give every arm the same compute, however large its steps are.
tiers: {unit: flops, budgets: [1e12]}

hardware: {sampling_batch: 1024, device: cpu}
