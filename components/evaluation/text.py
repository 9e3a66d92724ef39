"""Log-loss on held-out text, which shows forgetting where no verifier can."""

import time
from typing import Any

from rlscale.components.data.sets import ProblemTable
from rlscale.components.evaluation.probes import TextProbe, text_key
from rlscale.components.storage.store import Store
from rlscale.components.study.arm import Arm
from rlscale.components.training.episodes import Episode
from rlscale.components.training.ledger import Ledger
from rlscale.components.training.network import Network

LONGEST_PASSAGE = 1024


def probe_text(store: Store, arm: Arm, weights_id: str, network: Network, tokenizer: Any) -> None:
    """A problem's trace is scored after its prompt. A passage has no prompt, so its first token serves as one."""
    assert arm.probes.text
    started, table = time.perf_counter(), ProblemTable(store, arm.probes.text)
    episodes = []
    for row in table.rows_with_traces():
        prompt = table.prompt(row) if table.problem(row).question else []
        tokens = prompt + tokenizer.encode(table.problem(row).trace, add_special_tokens=not prompt)
        tokens = tokens[: min(len(prompt) + LONGEST_PASSAGE, arm.model.context or 10**9)]
        if len(tokens) > (given := max(1, len(prompt))):
            episodes.append(Episode(tokens[:given], tokens[given:]))
    losses = [-scores.mean().item() for scores in network.score_all(episodes, 1.0)]
    ledger = Ledger(
        flops_by_pass={"text": sum(arm.model.shape.forward(len(each.inputs)) for each in episodes)},
        device_seconds=network.team.size * (time.perf_counter() - started),
    )
    if network.team.leads:
        store.create(text_key(arm, weights_id), TextProbe(loss=losses, ledger=ledger))
