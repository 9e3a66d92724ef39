# The whole flow on a tiny model with random weights. It needs no download.
name: smoke

models: scratch

environments:
  - source: generator:largest_digit
    verifier: last_number
    held_out: 128

recipes:
  - lr: 1e-3
    prompts_per_step: 16
    samples_per_prompt: 16
    max_new_tokens: 1
    kl: 0

tiers: {unit: steps, first: 16, factor: 2, count: 3}

suites:
  - samples: 8

checkpoints: {per_doubling: 1}

hardware: {sampling_batch: 1024}
