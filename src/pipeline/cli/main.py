"""The command line. Each verb imports only what it needs, so that help and errors come at once."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

_MODULES = {"run": "start", "plan": "start", "search": "start", "list": "listing", "doctor": "doctor"}


def main(argv: Sequence[str]) -> int:
    # `python -m` looks in the current folder first, where a workload may be called signal.py or select.py.
    if not sys.flags.safe_path:
        sys.path.append(sys.path.pop(0))
    import signal

    from pipeline.cli.arguments import HELP, parse_arguments
    from pipeline.errors import UsageError
    from pipeline.invocation import AS_MODULE, program

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as orderly as Ctrl-C
    try:
        arguments = parse_arguments(argv)
        if "--version" in arguments.flags:
            print("shardsweep", importlib.import_module("importlib.metadata").version("shardsweep"))
            return 0
        if "--help" in arguments.flags:
            print(HELP.replace(AS_MODULE, program()), end="")
            return 0
        if "--details" in arguments.flags:
            importlib.import_module("pipeline.cli.terminal").Options.details = True
        module = importlib.import_module(f"pipeline.cli.{_MODULES.get(arguments.verb, 'manage')}")
        status: int = getattr(module, f"verb_{arguments.verb}")(arguments)
        return status
    except UsageError as error:
        from pipeline.privacy import Secrets

        return _complain(Secrets({"command": argv}).scrubbed(str(error)), 2)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        return _complain(f"{error.filename or 'a file'}: {error.strerror or error}.", 1)
    except KeyboardInterrupt:
        return _complain("interrupted.", 128 + signal.SIGINT)


def _complain(sentence: str, status: int) -> int:
    from pipeline.wording import printable

    print("error:", printable(sentence.replace("\n", " ")), file=sys.stderr)
    return status
