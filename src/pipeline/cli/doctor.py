"""The verb `doctor`."""

from pipeline.cli.arguments import CommandLine
from pipeline.cli.terminal import say
from pipeline.config.compose import compose
from pipeline.config.site_file import site_file
from pipeline.invocation import program
from pipeline.sweep.doctor.examination import Examination
from pipeline.wording import counted

_STYLES = {"pass": "green", "FAIL": "bold red", "not tried": "dim"}


def verb_doctor(arguments: CommandLine) -> int:
    composed = compose(arguments.overrides, arguments.config_dirs, arguments.config_name)
    examination, failures = Examination(composed, lambda text: say(text, "dim")), 0
    for line in examination.lines():
        failures += line.outcome == "FAIL"
        say(f"{line.outcome:10}{line.topic}: {line.text}", _STYLES[line.outcome])
    say()
    if failures:
        say(f"# site.yaml, as far as it is known. Fix the {counted(failures, 'failure')} above, and try it:", "bold")
        say(f"# {program()} doctor cluster=site.yaml", "bold")
    else:
        say("# site.yaml: save this, and give your sweeps cluster=site.yaml", "bold")
    print(site_file(examination.cluster), end="")
    return int(failures > 0)
