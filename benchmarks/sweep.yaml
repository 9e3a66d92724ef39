# The sweep that sweep.py measures.
name: sweep

models: scratch

environments:
  - source: generator:largest_digit
    verifier: last_number
    held_out: 256

recipes:
  - prompts_per_step: 16
    max_new_tokens: 1
    kl: 0.05

grid:
  recipes.lr: [1e-4, 3e-4, 1e-3, 3e-3]
  recipes.samples_per_prompt: [4, 16, 64]

tiers: {unit: flops, first: 6.25e10, factor: 2, count: 5}

# Training every arm to the top would take 1.23e13.
budget: {flops: 4.8e12}

suites:
  - samples: 4

hardware: {sampling_batch: 1024, device: cpu}
