"""The commands and their flags. Only the standard library is imported, so that --help is quick."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

from rlscale.components.core.errors import UserError
from rlscale.presets import preset_names

_SOURCE_HELP = "a log file, runs:/ID for an MLflow run, or several seeds' logs in a folder or joined by commas"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"rlscale {version('rlscale')}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="rlscale",
        description="Know what an RL run will reach before you pay for it.",
        epilog="Start with `rlscale run quickstart`. Local state is kept in RLSCALE_HOME (default ~/.rlscale).",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(handler: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(handler.split(":")[1], help=summary, description=summary, allow_abbrev=False)
        sub.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
        sub.set_defaults(handler=handler)
        return sub

    init = command("studies:init", "Write a commented study file.")
    init.add_argument("path", nargs="?", default="study.yaml", metavar="PATH", help="default: study.yaml")
    init.add_argument("--preset", choices=preset_names(), help="start from a copy of a preset")

    plan = command("studies:plan", "Check a study and price it, without training.")
    _add_study(plan)
    plan.add_argument("--target", type=float, metavar="SCORE", help="from its results, the cheapest way to this score")
    plan.add_argument("--queries", type=float, metavar="N", help="how many queries the model will serve")
    run = command("studies:run", "Run a study, or the part of it that is not done yet.")
    _add_study(run)
    _add_budget(run)
    _add_study(command("studies:status", "Show a study's results so far, or all stored studies."), optional=True)
    report = command("studies:report", "Rebuild a study's HTML report from the store.")
    _add_study(report)
    report.add_argument("--csv", metavar="FOLDER", help="also write its tables there")

    _add_study(
        command("studies:doctor", "Try this machine, or a study's hardware settings, on a tiny model."), optional=True
    )

    export = command("studies:export", "Write a checkpoint that from_pretrained loads.")
    _add_study(export)
    export.add_argument("destination", metavar="FOLDER", help="a new or empty folder")
    export.add_argument("--arm", help="an arm's name or id; needed if the study has several")
    export.add_argument("--step", type=int, help="default: the last checkpoint")

    ui = command("studies:ui", "Open MLflow on the runs view.")
    ui.add_argument("study", nargs="?", metavar="STUDY", help="default: the study with the newest run")
    ui.add_argument("--port", type=int, default=5000, help="default: 5000")
    ui.add_argument("--no-browser", action="store_true", help="only print the link")

    _add_service_commands(command)

    fit = command("curves:fit", "Fit a score-against-compute curve from any log, and forecast it.")
    fit.add_argument("file", metavar="FILE", help=_SOURCE_HELP)
    _add_selection(fit)
    fit.add_argument(
        "--at", type=float, action="append", default=[], metavar="COMPUTE", help="forecast here; default: 2x and 10x"
    )
    fit.add_argument("--target", type=float, metavar="SCORE", help="find the compute for this score, a fraction")
    fit.add_argument("--plot", metavar="IMAGE", help="also write a .png or .svg")

    compare = command("curves:compare", "Say whether one recipe's ceiling is higher, or it is only faster.")
    compare.add_argument("sources", nargs="+", metavar="SOURCE", help=f"one study, or two or more of: {_SOURCE_HELP}")
    _add_selection(compare)
    compare.add_argument("--arm", action="append", default=[], help="of a study: only arms whose names contain this")
    compare.add_argument("--seed-spread", type=float, metavar="SD", help="between seeds' ceilings; default: 0.015")
    compare.add_argument("--plot", metavar="IMAGE", help="also write a .png or .svg")

    backtest = command("curves:backtest", "Test the forecaster on finished runs, beside simpler methods.")
    backtest.add_argument("folder", metavar="FOLDER", help="a log for each run, and optionally an INDEX.csv")
    _add_selection(backtest)

    passk = command("curves:passk", "Estimate pass@k from counts of correct samples.")
    passk.add_argument("file", metavar="FILE", help="a table with the columns problem_id, n and correct")
    passk.add_argument("--k", type=int, nargs="+", action="extend", required=True, metavar="K")

    grade = command("grading:grade", "Grade a file of responses, and check the verifier against any labels.")
    grade.add_argument("file", metavar="FILE", help="JSONL with `response`, and `gold` or a HumanEval or MBPP row")
    grade.add_argument("--verifier", required=True, metavar="NAME", help="math, code, choice, ... or FILE.py:FUNCTION")
    grade.add_argument("--seconds", type=float, default=10.0, help="the limit for one response; default: 10")
    grade.add_argument("--workers", type=int, help="default: one a core")
    grade.add_argument("--correct-from", type=float, default=1.0, metavar="REWARD", help="default: 1")
    grade.add_argument("--no-sandbox", action="store_true", help="run model-written code with your own rights")
    return parser


def _add_service_commands(command: Callable[[str, str], argparse.ArgumentParser]) -> None:
    up = command("service:up", "Start Prefect, a worker, MLflow and S3 on this machine, until Ctrl-C.")
    for name, port in (("prefect", 4200), ("mlflow", 5000), ("s3", 9000)):
        up.add_argument(f"--{name}-port", type=int, default=port, metavar="PORT", help=f"default: {port}")
    up.add_argument("--no-s3", action="store_true", help="start no S3 server, and leave the worker your AWS settings")

    deploy = command("service:deploy", "Register a study with a Prefect server, on a schedule or not.")
    _add_study(deploy)
    deploy.add_argument("--cron", help="as in '0 2 * * *'; with no budget, each run climbs one tier")
    deploy.add_argument("--every", type=float, metavar="SECONDS", help="a fixed interval, in place of --cron")
    deploy.add_argument("--timezone", default="UTC", help="of --cron; default: UTC")
    _add_budget(deploy)
    deploy.add_argument("--pool", default="rlscale", help="the work pool; default: rlscale")
    deploy.add_argument(
        "--flow", choices=("study", "data", "evaluate", "report"), default="study", help="default: study"
    )

    _add_study(command("service:sync", "Rebuild a study's MLflow experiment from the store."))

    gc = command("service:gc", "Delete the checkpoint files that the retention rule does not keep.")
    _add_study(gc)
    gc.add_argument("--keep-states", type=int, metavar="N", help="default: the study's checkpoints.keep_states")
    gc.add_argument("--dry-run", action="store_true", help="only list them")


def _add_budget(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-tiers", type=int, metavar="N", help="advance the study by this many tiers, then stop")
    parser.add_argument("--max-device-hours", type=float, metavar="HOURS", help="pause after about this much")


def _add_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--x", metavar="COLUMN", help="the compute; default: guessed from the names")
    parser.add_argument("--y", metavar="COLUMN", help="the score; default: guessed from the names")
    parser.add_argument(
        "--where", action="append", default=[], metavar="CONDITION", help="keep rows, as in type=eval or 'step>=100'"
    )
    parser.add_argument(
        "--range",
        dest="score_range",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="the lowest and highest possible reward, if not 0 and 1",
    )


def _add_study(parser: argparse.ArgumentParser, *, optional: bool = False) -> None:
    parser.add_argument(
        "study",
        nargs="?" if optional else None,
        metavar="STUDY",
        help=f"a YAML file or a preset: {', '.join(preset_names())}",
    )
    parser.add_argument(
        "--set",
        dest="overrides",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change a setting, as in --set recipes.lr=1e-5 or --set 'seeds=[0,1,2]'",
    )
