"""A trainer that starts at once and can be made to misbehave. Each step moves one weight, so its end is known."""

import argparse
import json
import os
import shutil
import signal
import struct
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
for flag in ("--model", "--folder"):
    parser.add_argument(flag, type=Path)
for flag, default in {"--last": 10**6, "--every": 2, "--hang-at": 0, "--tear-at": 0}.items():
    parser.add_argument(flag, type=int, default=default)
parser.add_argument("--step-seconds", type=float, default=0.3)
parser.add_argument("--save-seconds", type=float, default=0)
parser.add_argument("--fault", default="")
parser.add_argument("--text", action="append")
args = parser.parse_args()
notes = args.folder.with_name("notes")
notes.mkdir(exist_ok=True)


def is_first_time(name):
    is_new = not (notes / name).exists()
    (notes / name).touch()
    return is_new


def save(step):
    place = args.folder / f"checkpoint-{step}"
    place.mkdir(exist_ok=True)
    shutil.copyfile(args.model / "config.json", place / "config.json")
    name = "shard_rank_0.pt" if args.fault == "shards" else "model.safetensors"
    (place / name).write_bytes(weights)
    if step == args.tear_at and is_first_time("torn"):
        time.sleep(600)
    time.sleep(args.save_seconds)
    (place / "optimizer.pt").write_bytes(bytes(200_000))
    with (notes / "saves").open("a") as file:
        print(step, time.time(), file=file)


if args.fault == "deaf":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
saved = [] if args.fault == "restarts" else [int(path.name[11:]) for path in args.folder.glob("checkpoint-*")]
step = max(saved, default=0)
with (notes / "starts").open("a") as file:
    print(json.dumps({"step": step, "pid": os.getpid(), "text": args.text}), file=file)
if args.fault == "fails" and not (notes / "mended").exists():
    sys.exit("No module named 'flash_attn'")
source = args.model / "model.safetensors"
if step:
    (args.folder / f"checkpoint-{step}/optimizer.pt").read_bytes()
    source = min(
        (args.folder / f"checkpoint-{step}").glob("[ms]*[st]"), key=lambda path: path.name != "model.safetensors"
    )
weights = bytearray(source.read_bytes())
while step < args.last:
    step += 1
    if step == args.hang_at and is_first_time("hung"):
        time.sleep(600)
    time.sleep(args.step_seconds)
    weights[-4:] = struct.pack("f", struct.unpack("f", weights[-4:])[0] + 1)
    if step % args.every == 0:
        save(step)
