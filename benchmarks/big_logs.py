"""CPU time and memory of `fit` and `watch --once` on console logs of 100 MB, as verl writes them.

python benchmarks/big_logs.py
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZE = 100_000_000


def step_line(step: int, steps: int, luck: random.Random) -> str:
    reward = 0.1 + 0.6 * step / (step + steps / 4) + luck.uniform(-0.05, 0.05)
    return (
        f"(TaskRunner pid=4242) step:{step} - actor/entropy:{luck.random():.3f} - actor/pg_loss:{luck.gauss(0, 1):.3f}"
        f" - actor/grad_norm:{luck.random():.3f} - critic/score/mean:{reward:.3f} - critic/score/max:1.000"
        f" - response_length/mean:{luck.uniform(400, 900):.3f} - response_length/clip_ratio:0.010"
        f" - timing_s/step:{luck.uniform(20, 30):.3f}\n"
    )


def server_line(luck: random.Random) -> str:
    return (
        f"(vLLMHttpServer pid=77) INFO 03-01 12:{luck.randrange(60):02}:07 [loggers.py:127] Engine 000: "
        f"Avg prompt throughput: {luck.uniform(0, 9000):.1f} tokens/s, Running: {luck.randrange(256)} reqs, "
        f"Waiting: {luck.randrange(9)} reqs, GPU KV cache usage: {luck.uniform(0, 99):.1f}%\n"
    )


def timed(home: Path, *arguments: str) -> str:
    started, command = time.monotonic(), [sys.executable, "-m", "rlscale", *arguments, "--json"]
    process = subprocess.Popen(command, env=os.environ | {"RLSCALE_HOME": str(home)}, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    seconds = f"{usage.ru_utime + usage.ru_stime:.1f} CPU s ({time.monotonic() - started:.1f} s in all)"
    return f"{seconds} and {usage.ru_maxrss / 1000:.0f} MB"


def main() -> None:
    for steps, name in ((420_000, "420,000 steps"), (2_000, "2,000 steps among vLLM's lines")):
        with tempfile.TemporaryDirectory() as scratch:
            home, log, luck = Path(scratch), Path(scratch, "train.log"), random.Random(0)
            with log.open("w") as file:
                written = 0
                for step in range(1, steps + 1):
                    written += file.write(step_line(step, steps, luck))
                    while steps < 10_000 and written < SIZE * step / steps:
                        written += file.write(server_line(luck))
            print(f"{name}, {log.stat().st_size / 1e6:.0f} MB")
            print("  fit:", timed(home, "fit", str(log)))
            print("  watch --once:", timed(home, "watch", str(log), "--once"))
            with log.open("a") as file:
                file.writelines(step_line(steps + more, steps, luck) for more in range(1, 11))
            print("  and after ten more lines:", timed(home, "watch", str(log), "--once"), flush=True)


if __name__ == "__main__":
    main()
