"""Grading throughput. For math both sides are warmed up; for code the pool's start-up counts.

python benchmarks/grading.py FOLDER_OF_PROBLEMS
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from math_verify import parse, verify

import rlscale
from rlscale.components.core.problem import Problem, Response
from rlscale.components.verifiers.pool import GradingPool
from rlscale.components.verifiers.verifier import Limits

folder = Path(sys.argv[1])
solutions = folder / "gsm8k_model_solutions_2000.jsonl"
rows = [json.loads(line) for line in solutions.read_text().splitlines()]
verify(parse("$x+1$"), parse("$1+x$"))
grade = rlscale.grade

started = time.perf_counter()
for row in rows:
    verify(parse(str(row["gold"])), parse(row["response"]))
theirs = len(rows) / (time.perf_counter() - started)
with GradingPool(Limits(), workers=1) as pool:
    pool.submit("math", problem=Problem("", "x+1"), response=Response(r"\boxed{1+x}")).result()
    started = time.perf_counter()
    futures = [pool.submit("math", problem=Problem("", str(r["gold"])), response=Response(r["response"])) for r in rows]
    assert not any(future.result().failure for future in futures)
    ours = len(rows) / (time.perf_counter() - started)
print(f"GSM8K solutions a second: math-verify {theirs:.0f}, rlscale {ours:.0f} ({ours / theirs:.1f}x)")

programs = [json.loads(line) for line in (folder / "humaneval.jsonl").read_text().splitlines()]
with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
    file.writelines(json.dumps({**row, "response": row["canonical_solution"]}) + "\n" for row in programs)
    file.flush()
    started = time.perf_counter()
    passed = grade(file.name, "code").counts["correct"]
print(
    f"HumanEval programs a second, sandboxed: {len(programs) / (time.perf_counter() - started):.1f} ({passed} passed)"
)
