"""The command that turns a pickled or a sharded checkpoint into safetensors."""

import re
import shlex
from pathlib import PurePosixPath

# weights_only refuses all but tensors. The copies part tied weights, which safetensors will not save as they are.
_UNPICKLE = (
    "import sys, torch, safetensors.torch as s; "
    "s.save_file({k: v.contiguous().clone() for f in sys.argv[2:] "
    'for k, v in torch.load(f, "cpu", weights_only=True).items()}, sys.argv[1], {"format": "pt"})'
)
_PICKLE = re.compile(
    r"(pytorch_model(-\d+-of-\d+|_fsdp)?|adapter_model)\.bin|(?!.*(optim|sched|rng|scaler|data|state)).*\.pth?"
)


def how_to_convert(address: str, place: str, names: list[str]) -> str | None:
    """Say why the files of one checkpoint cannot be read and what converts them, if they hold weights at all."""
    root = "LOCAL_COPY" if "://" in address else address
    paths = [PurePosixPath(root, name) for name in names]
    here, kind, command = PurePosixPath(root, place), "unmerged shards", None

    def first(pattern: str) -> PurePosixPath | None:
        return next((path for path in paths if re.search(pattern, str(path))), None)

    def words(*parts: object) -> str:
        return shlex.join(map(str, parts))

    if shard := first(r"/model_world_size_\d+_rank_\d+\.pt$") or first(r"/dist_ckpt/[^/]+$"):
        backend, actor = (
            ("fsdp", shard.parent) if shard.name.startswith("model_world") else ("megatron", shard.parent.parent)
        )
        merge = ["merge", "--backend", backend, "--local_dir", actor, "--target_dir", actor / "merged"]
        command = words("python", "-m", "verl.model_merger", *merge)
    elif pickles := [path for path in paths if _PICKLE.fullmatch(path.name)]:
        name = f"{'adapter_' * pickles[0].name.startswith('adapter')}model.safetensors"
        target = here.with_suffix(".safetensors") if pickles[0] == here else pickles[0].with_name(name)
        parts = [path for path in pickles if "-of-" in path.name] or pickles[:1]
        kind, command = (
            "a pickle, which can run code and is never loaded",
            words("python", "-c", _UNPICKLE, target, *parts),
        )
    elif shard := first(r"_model_states\.pt$"):
        above, options = shard.parent.parent, ["--tag", shard.parent.name, "--safe_serialization"]
        command = words("python", above / "zero_to_fp32.py", above, here / "merged", *options)
    elif shard := first(r"/[^/]*model[^/]*/[^/]+\.distcp$") or first(r"\.distcp$"):
        command = words("accelerate", "merge-weights", shard.parent, here / "merged")
    copy = " Do that on a local copy, and upload the result." * (root != address)
    return command and f"{address}/{place} holds {kind}. To convert it, run:\n  {command}\n{copy}".rstrip()
