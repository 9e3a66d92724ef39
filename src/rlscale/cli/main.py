"""The entry point, which runs one command and turns errors into messages and exit codes."""

import gc
import io
import json
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from importlib.metadata import version
from importlib.util import find_spec

from cyclopts import App, CycloptsError, Parameter
from rich.console import Console

from rlscale.cli.output import Output
from rlscale.components.core.errors import PrintableStream, RlscaleError, UserError

# Each module is imported only when one of its commands runs, which keeps the others' libraries out of the way.
COMMANDS = {
    "init": ("studies", "Write a commented study file."),
    "plan": ("studies", "Check a study and price it, without training."),
    "run": ("studies", "Run a study, or the part of it that is not done yet."),
    "evaluate": ("studies", "Score another trainer's checkpoints on a study's suites."),
    "status": ("studies", "Show a study's results so far, or all stored studies."),
    "report": ("studies", "Rebuild a study's HTML report from the store."),
    "doctor": ("studies", "Try this machine, or a study's hardware settings, on a tiny model."),
    "export": ("studies", "Write a checkpoint that from_pretrained loads."),
    "ui": ("service", "Open MLflow on the runs view."),
    "up": ("service", "Start Prefect, a worker, MLflow and S3 on this machine, until Ctrl-C."),
    "deploy": ("service", "Register a study with a Prefect server, on a schedule or not."),
    "sync": ("service", "Rebuild a study's MLflow experiment from the store."),
    "gc": ("service", "Delete the checkpoint files that the retention rule does not keep."),
    "fit": ("curves", "Forecast a run from any log, and say whether to go on."),
    "watch": ("logs", "Follow a run's log as it grows: forecasts, their checks, and alerts."),
    "import": ("logs", "Put other trainers' logs into the store and MLflow."),
    "compare": ("curves", "Say which recipe ends higher or is only faster, and which to stop."),
    "backtest": ("backtest", "Test the forecaster on finished runs, beside simpler methods."),
    "passk": ("curves", "Estimate pass@k from counts of correct samples."),
    "grade": ("grading", "Grade a file of responses, and check the verifier against any labels."),
}


def _run_command(words: list[str]) -> int:
    app = App(
        name="rlscale",
        help="Know what an RL run will reach before you pay for it. Start with `rlscale run quickstart`. "
        "Local state is kept in RLSCALE_HOME (default ~/.rlscale).",
        help_format="plaintext",
        console=Console(force_terminal=None if sys.stdout.isatty() else False),
        version=lambda: f"rlscale {version('rlscale')}",
        default_parameter=Parameter(allow_repeating=True, json_list=False),
        name_transform=lambda name: name.replace("_", "-"),
    )
    for place, (name, (module, summary)) in enumerate(COMMANDS.items()):
        function_name = "import_logs" if name == "import" else name
        app.command(f"rlscale.cli.{module}:{function_name}", name=name, help=summary, sort_key=place)
    see_help = f"See `{' '.join(['rlscale', *COMMANDS.keys() & words[:1]])} --help`."
    if not words:
        raise UserError(f"Name a command. {see_help}")
    try:
        function, bound, _ = app.parse_args(words, print_error=False, exit_on_error=False, verbose=False)
    except CycloptsError as error:
        raise UserError(f"{' '.join(str(error).split())} {see_help}") from error
    if "json" not in bound.signature.parameters:
        # It is --help or --version.
        function(*bound.args, **bound.kwargs)
        return 0
    bound.apply_defaults()
    out = Output(sys.stdout, bound.arguments.pop("json"))
    # Whatever a library prints goes to standard error, so standard output holds only the result.
    with redirect_stdout(sys.stderr):
        return function(out, **bound.arguments) or 0


def _library_left_out(error: BaseException | None) -> str | None:
    """Name the library that an error is about, if it is absent, as most are from the light install."""
    while error and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__
    library = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
    return library if library and not find_spec(library) else None


def main(argv: Sequence[str] | None = None) -> int:
    # At the usual threshold, the collector walks the libraries again and again while they are imported.
    gc.set_threshold(100_000)
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    # Messages, warnings, log lines and tracebacks can all quote a file.
    sys.excepthook = lambda _kind, error, _trace: traceback.print_exception(error, file=PrintableStream(sys.stderr))
    with redirect_stderr(PrintableStream(sys.stderr)):
        return _run_and_explain(words)


def _run_and_explain(words: list[str]) -> int:
    try:
        return _run_command(words)
    except KeyboardInterrupt:
        message, code = "Interrupted. Nothing stored is lost; the same command goes on from there.", 130
    except RlscaleError as error:
        message, code = str(error), 2 if isinstance(error, UserError) else 1
    except ImportError as error:
        if not (library := _library_left_out(error)):
            raise
        message = f"This needs {library}, which is not installed. In rlscale's folder, `pip install .` adds all of it."
        code = 2
    except BrokenPipeError:
        return 1
    except OSError as error:
        if error.errno is None:
            raise
        message, code = f"{error}. Check the path, its permissions and the free space, and run again.", 2
    print(f"rlscale: {message}", file=sys.stderr)
    if "--json" in words:
        print(json.dumps({"error": message}))
    return code
