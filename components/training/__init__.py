"""The RL step and its compute ledger."""
