# The study behind the example in analyses.md: the lab preset, with three recipes, a control and three seeds.
name: lab-study

models:
  - name: tiny
    source: scratch
    scratch: {layers: 3, width: 64, context: 64, thinks: true}
    warm_start: {steps: 2500, batch: 48, lr: 1.5e-3}

environments:
  - source: generator:digit_sum
    limit: 15000
    prompt: "{question}<think>"
    verifier: last_number
    strict_verifier: exact
    held_out: 300

recipes:
  - &usual {algorithm: grpo, lr: 6e-5, prompts_per_step: 16, samples_per_prompt: 8, max_new_tokens: 22, kl: 0}
  - {<<: *usual, algorithm: gspo}
  # This model knows no words, so its thinking is closed without any.
  - {<<: *usual, algorithm: scalerl, interrupt: {text: ""}}
  - {<<: *usual, name: control, reward: random}

seeds: [0, 1, 2]

tiers: {unit: steps, budgets: [8, 32, 128, 362]}

checkpoints: {per_doubling: 2, first_step: 2}

suites:
  - {name: held-out, chance: 0.1}
  - name: eight-digits
    data: {source: "generator:digit_sum", limit: 100, options: {fewest: 8, most: 8}}
    chance: 0.1
    samples: 2
    max_new_tokens: 40
  - name: largest-digit
    data: {source: "generator:largest_digit", limit: 100}
    samples: 2

probes: {samples: 32, budgets: [0, 3, 6, 10, 14, 19], force: "", answer_tokens: 2, text: traces}

# A made-up price, and about what one CPU core does on this model.
prices: {gpu_hour: 0.05, training_flops_per_second: 1e10}

hardware: {micro_batch_tokens: 512, sampling_batch: 1024, parallel_arms: 2}
