# prefect --no-prompt deploy --prefect-file infra/prefect.yaml --all
# The flows come from the installed package, so there is nothing to pull.
name: rlscale
pull: []

definitions:
  study: &study
    name: example
    models: [{name: scratch, source: scratch}]
    environments: [{name: digits, source: "generator:largest_digit", verifier: last_number, held_out: 128}]
    recipes: [{lr: 0.001, prompts_per_step: 16, samples_per_prompt: 16, max_new_tokens: 1, kl: 0}]
    tiers: {unit: steps, budgets: [16, 32, 64]}
  pool: &pool
    name: rlscale
    job_variables: {env: {PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "30"}}

deployments:
  - name: example
    entrypoint: rlscale.flows.study.run_study
    parameters: {study: *study, max_tiers: 1, stop_if_changed: true}
    work_pool: *pool
    schedules: [{cron: "0 2 * * *", timezone: UTC, slug: nightly}]
  - name: example
    entrypoint: rlscale.flows.study.prepare_data
    parameters: {study: *study, stop_if_changed: true}
    work_pool: *pool
  - name: example
    entrypoint: rlscale.flows.study.evaluate_study
    parameters: {study: *study}
    work_pool: *pool
  - name: example
    entrypoint: rlscale.flows.study.report_study
    parameters: {study: *study}
    work_pool: *pool
