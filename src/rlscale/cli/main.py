"""Entry point: parses arguments, runs one command, and turns errors into messages and exit codes."""

import io
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module

from rlscale.cli.arguments import build_parser
from rlscale.components.core.errors import RlscaleError, UserError


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    stdout = sys.stdout
    if isinstance(stdout, io.TextIOWrapper):
        stdout.reconfigure(errors="replace")
    try:
        arguments = build_parser().parse_args(words)
        module, name = arguments.handler.split(":")
        from rlscale.cli.output import Output

        # Whatever a library prints goes to standard error, so standard output holds only the result.
        with redirect_stdout(sys.stderr):
            return getattr(import_module(f"rlscale.cli.{module}"), name)(arguments, Output(stdout, arguments.json)) or 0
    except KeyboardInterrupt:
        message, code = "Interrupted. Nothing stored is lost; the same command goes on from there.", 130
    except RlscaleError as error:
        message, code = str(error), 2 if isinstance(error, UserError) else 1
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
