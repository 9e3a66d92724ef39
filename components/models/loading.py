"""Loading the weights of an arm's checkpoint."""

from pathlib import Path

from rlscale.components.core.arm import Arm
from rlscale.components.core.settings.hardware import Hardware
from rlscale.components.models.locking import WarmStarted, base_folder, warm_start_key
from rlscale.components.models.network import Network
from rlscale.components.models.policy import Policy
from rlscale.components.models.weights import add_adapter
from rlscale.components.storage.history import Checkpoint
from rlscale.components.storage.store import Store
from rlscale.components.system.ranks import Ranks


def start_folder(store: Store, arm: Arm) -> Path:
    """Return a local folder with the weights that RL starts from: the warm start's, or else the base model's."""
    if arm.warm_start:
        return store.open_files(store.get(warm_start_key(arm), WarmStarted).weights)
    return base_folder(store, arm.model)


def load_policy(store: Store, arm: Arm, checkpoint: Checkpoint | None) -> Policy:
    """With no checkpoint, the starting model without any adapter."""
    saved = store.open_files(checkpoint.weights) if checkpoint and checkpoint.weights else None
    lora = arm.recipe.lora if checkpoint else None
    folder = saved if saved and not lora else start_folder(store, arm)
    policy = Policy.load(folder, arm.precision, fp32_head=arm.recipe.fp32_head)
    if lora:
        add_adapter(policy.model, lora, arm.seed, saved)
    return policy


def network_for(policy: Policy, hardware: Hardware, ranks: Ranks, *, critic: bool = False) -> Network:
    return Network(
        policy, hardware.micro_batch_tokens, ranks, recompute=hardware.activation_checkpointing, critic=critic
    )
