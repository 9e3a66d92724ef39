# A real language model learns to answer sums, in minutes on a laptop's CPU.
name: quickstart

models: HuggingFaceTB/SmolLM2-135M-Instruct

environments:
  - source: generator:arithmetic
    options: {low: 10, high: 49}
    verifier: last_number
    held_out: 96

recipes:
  - lr: 1e-5
    prompts_per_step: 8
    samples_per_prompt: 8
    max_new_tokens: 16
    kl: 0

tiers: {unit: steps, budgets: [6, 11, 16]}

suites:
  - samples: 2

# On a model this small, short packs keep attention cheap.
hardware: {micro_batch_tokens: 512, sampling_batch: 64}
