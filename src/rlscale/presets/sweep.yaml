# One budget for a sweep on a laptop: every arm gets the first tier, the losers are parked, and the winner is scaled.
name: sweep

# There are three sizes. A model may have recipe settings of its own.
models:
  - {name: small, source: scratch, scratch: {width: 32}}
  - {name: medium, source: scratch, scratch: {width: 64}}
  - {name: large, source: scratch, scratch: {width: 96}, recipe: {warmup_steps: 2}}

environments:
  - source: generator:largest_digit
    verifier: last_number
    held_out: 256

# The first 24 steps of the three are the same, so they are trained once.
recipes:
  - &plain {name: plain, prompts_per_step: 8, samples_per_prompt: 8, max_new_tokens: 1, kl: 0.05, weight_decay: 0.1}
  - {<<: *plain, name: staged, stages: [{at: 24, prompts_per_step: 16, reset_reference: true}]}
  # At this rate weight decay wipes the model, which shows a collapse.
  - {<<: *plain, name: reckless, stages: [{at: 24, lr: 10}]}

grid:
  recipes.lr: [3e-4, 3e-3]

tiers: {unit: steps, budgets: [64, 128, 256, 512]}

budget: {flops: 4e12}

decay: {tiers: 4}

checkpoints: {per_doubling: 3, first_step: 3}

# A made-up price.
prices: {gpu_hour: 0.05}

hardware: {sampling_batch: 1024, device: cpu}
