"""What a rank holds in memory for one checkpoint of one arm."""

from dataclasses import dataclass
from pathlib import Path

from rlscale.components.config.hardware import Hardware
from rlscale.components.data.sets import ProblemTable
from rlscale.components.environments.rollouts import Roller
from rlscale.components.models.locking import base_folder
from rlscale.components.models.policy import Policy
from rlscale.components.models.weights import add_adapter
from rlscale.components.sampling.engine import Engine
from rlscale.components.storage.arms import Checkpoint
from rlscale.components.storage.store import Store
from rlscale.components.study.arm import Arm
from rlscale.components.study.screening import rows_to_train_on
from rlscale.components.study.start import find_warm_start
from rlscale.components.training.batches import BatchMaker, Position
from rlscale.components.training.network import Network
from rlscale.components.training.state import load_state
from rlscale.components.training.team import Team
from rlscale.components.training.trainer import Trainer
from rlscale.components.training.update import Updater


@dataclass
class Loaded:
    key: tuple[str, str]
    """The arm's id and the checkpoint's."""
    network: Network
    engine: Engine
    roller: Roller
    trainer: Trainer | None = None


def start_folder(store: Store, arm: Arm) -> Path:
    """The weights that RL starts from."""
    warm = find_warm_start(store, arm)
    return store.open_files(warm.weights) if warm else base_folder(store, arm.model)


def load_policy(store: Store, arm: Arm, checkpoint: Checkpoint | None) -> Policy:
    """With no checkpoint, the starting model without any adapter."""
    saved = store.open_files(checkpoint.weights) if checkpoint and checkpoint.weights else None
    lora = arm.recipe.lora if checkpoint else None
    folder = saved if saved and not lora else start_folder(store, arm)
    policy = Policy.load(folder, arm.precision, fp32_head=arm.recipe.fp32_head)
    if lora:
        add_adapter(policy.model, lora, arm.seed, saved)
    return policy


def network_for(policy: Policy, hardware: Hardware, team: Team, *, critic: bool = False) -> Network:
    return Network(
        policy, hardware.micro_batch_tokens, team, recompute=hardware.activation_checkpointing, critic=critic
    )


def resume_trainer(store: Store, arm: Arm, hardware: Hardware, loaded: Loaded, checkpoint: Checkpoint) -> Trainer:
    recipe, team = arm.recipe, loaded.network.team
    reference = critic = None
    if recipe.kl > 0:
        frozen = load_policy(store, arm, None)
        frozen.model.requires_grad_(False)
        reference = network_for(frozen, hardware, team)
    if recipe.has_critic:
        critic = network_for(load_policy(store, arm, None), hardware, team, critic=True)
    updater = Updater(recipe, loaded.network, reference, critic)
    position = Position(drawn=[0] * len(arm.environments))
    if checkpoint.optimizer:
        position = load_state(updater.state(), store.open_files(checkpoint.optimizer), team)
    tables = [ProblemTable(store, environment.problems) for environment in arm.environments]
    rows = [rows_to_train_on(store, arm, environment) for environment in arm.environments]
    return Trainer(
        arm, BatchMaker(arm, tables, rows, loaded.roller, position), loaded.engine, updater, checkpoint.ledger
    )
