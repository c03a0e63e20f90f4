"""The config source through which Hydra reads our files and the user's, and the calls that make it compose them."""

import contextlib
import io
import math
import os
import posixpath
import re
import warnings
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import hydra
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from pipeline import resources
from pipeline.config import keys, limits, resolvers
from pipeline.config.groups import Groups
from pipeline.config.rewriting import NO_FLAGS, TYPED, Rewriter
from pipeline.config.settings import Setting
from pipeline.config.yaml_files import load_as_hydra_does, load_mapping, package_of
from pipeline.errors import UsageError

ROOT = "config"
_PRIMARY = "sweep/_config_name_"


@dataclass(frozen=True)
class Composition:
    """What Hydra made of one choice of files, before interpolation."""

    content: dict[str, Any]
    stack: list[Setting]  # in the order in which Hydra merged them
    choices: dict[str, str]  # the user's groups, by where they lie
    packages: set[str]  # the keys at the top that those fill
    taken_back: list[Setting]  # by `~key`


@dataclass
class CompositionRequest:
    """One composition's words, and the files that Hydra has asked for."""

    rewriter: Rewriter
    overrides: list[str]
    primary: Path | None
    files: dict[str, tuple[Any, str | None, list[Setting]]] = field(default_factory=dict)
    growth: limits.Growth = field(default_factory=limits.Growth)

    @property
    def sweep(self) -> Path | None:
        """The file that the sweep is called after."""
        names = [word.removeprefix("+sweep=") for word in self.overrides if word.startswith("+sweep=")]
        return self.path(f"sweep/{names[0]}") if names else self.primary

    def path(self, name: str) -> Path | None:
        if name == TYPED:
            return Path("the command line")
        if name in (ROOT, NO_FLAGS, _PRIMARY):
            return self.primary if name == _PRIMARY else resources.CONF / "config.yaml"
        wanted = self.rewriter.wanted.get(name)
        return self.rewriter.groups.find(wanted) if wanted else self.rewriter.groups.file(name)

    def read(self, name: str) -> tuple[Any, str | None, list[Setting]]:
        """The content, its package, and the settings that it holds."""
        if name not in self.files:
            content, _, _ = self.files[name] = self._rewritten(name)
            self.growth.add_values(content, self.path(name))
            if overused := self.growth.add_includes(name, _included(name, content)):
                often = f"is included more than {limits.USES_OF_A_FILE} times"
                raise UsageError(f"{self.path(overused) or overused} includes itself, or {often}.")
        return self.files[name]

    def _rewritten(self, name: str) -> tuple[Any, str | None, list[Setting]]:
        path, group = self.path(name), name.partition("/")[0]
        assert path is not None
        if name == TYPED:
            return self.rewriter.typed_values(), "_global_", []
        if name == NO_FLAGS:
            return {"xla_flags": None}, "_global_", []
        if name == ROOT:
            content = load_mapping(path)
            self.rewriter.wanted |= {f"{g}/{n}": Setting(g, n) for g, n in (("cluster", "local"), ("target", "cpu"))}
            # Every group has a place here, so that any file or word can choose by overriding.
            content["defaults"] += [{group: None} for group in self.rewriter.groups.in_root]
            content["defaults"] += [_PRIMARY] if self.primary else []
            return content, None, []
        if group in keys.GROUPS:
            return self.rewriter.machine(group, path), None, []
        if group == "sweep" or (package := package_of(path)) == "_global_":
            alone = name == _PRIMARY and any(word.startswith("+sweep=") for word in self.overrides)
            content, settings = self.rewriter.sweep(path, natural=group != "sweep" or name == _PRIMARY, alone=alone)
            return content, "_global_", settings
        return load_as_hydra_does(path), package and package.removeprefix("_global_."), []

    def compose(self) -> Composition:
        config = hydra.compose(ROOT, self.overrides, return_hydra_config=True)
        HydraConfig.instance().set_config(config)  # for ${hydra:runtime.cwd}
        own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        content: Any = OmegaConf.to_container(own)
        has = self.rewriter.groups.has
        chosen = config.hydra.runtime.choices.items()
        choices = {key: re.sub(r"\.ya?ml$", "", name) for key, name in chosen if name and has(key)}
        merged = [(name, "") for name, (_, _, settings) in self.files.items() if settings]
        if len(merged) > 1 or any(has(name.partition("/")[0]) for name in self.files):  # else there is no order
            defaults = GlobalHydra.instance().config_loader().compute_defaults_list(ROOT, self.overrides, RunMode.RUN)
            merged = [(each.config_path, each.package) for each in defaults.defaults if each.config_path in self.files]
        stack = [setting for name, _ in merged for setting in self.files[name][2]] + self.rewriter.typed
        packages = {package.partition(".")[0] for name, package in merged if has(name.partition("/")[0])}
        packages = {name for name in packages | choices.keys() if name in content and not keys.is_ours(name)}
        return Composition(content, stack, choices, packages, self.rewriter.taken_back)

    def show_info(self, what: str) -> None:
        _hydra().show_info(what, ROOT, self.overrides)

    def completions(self, word: str) -> list[str]:
        choices = [each for each in self.overrides if " " not in each]
        os.environ["COMP_LINE"] = " ".join(["pipeline", *choices, word])
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            _hydra().shell_completion(ROOT, ["query=bash"])
        return printed.getvalue().split()


def _hydra() -> Any:
    return GlobalHydra.instance().hydra


def _included(name: str, content: object) -> Iterator[str]:
    """The files that a defaults list names. An override only replaces one."""
    defaults = content.get("defaults") if isinstance(content, dict) else None
    for entry in defaults if isinstance(defaults, list) else ():
        for key, options in entry.items() if isinstance(entry, dict) else [("", entry)]:
            group = str(key).removeprefix("optional ").partition("@")[0]
            for option in options if isinstance(options, list) else [options]:
                if option not in (None, "_self_") and not group.startswith("override "):
                    path = posixpath.join(posixpath.dirname(name), group, str(option).partition("@")[0])
                    yield path.removeprefix("/")


class Source(ConfigSource):
    request: ClassVar[CompositionRequest]  # Hydra makes and copies sources itself

    @staticmethod
    def scheme() -> str:
        return "shardsweep"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        ours = ("", "sweep", posixpath.dirname(TYPED), *keys.GROUPS)
        return config_path in ours or self.request.rewriter.groups.has(config_path)

    def is_config(self, config_path: str) -> bool:
        return self.request.path(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        content, package, _ = self.request.read(config_path)
        header = {"package": package}
        return ConfigResult(self.provider, str(self.request.path(config_path)), OmegaConf.create(content), header)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        groups = self.request.rewriter.groups
        files = groups.options(config_path) if config_path and results_filter != ObjectType.GROUP else []
        folders = groups.below(config_path) if config_path else ["sweep", *keys.GROUPS, *groups.own]
        return sorted({*files, *(folders if results_filter != ObjectType.CONFIG else [])})


class SearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        folders = ", ".join(map(str, Source.request.rewriter.groups.folders))
        search_path.append("shardsweep", f"{Source.scheme()}://{folders}")


def requests(
    typed: Sequence[Setting], groups: Groups, primary: Path | None, notes: list[str]
) -> Generator[CompositionRequest, None, None]:
    """One for each choice among the alternatives, which show only as Hydra reads the files. Hydra is ready for it."""
    Plugins.instance().register(Source)
    Plugins.instance().register(SearchPath)
    resolvers.register()
    picks: list[int] = []
    for count in range(1, limits.COMPOSITIONS + 1):
        rewriter = Rewriter(groups, picks, notes)
        Source.request = CompositionRequest(rewriter, rewriter.overrides(typed), primary)
        with hydra.initialize(None, "shardsweep", version_base="1.3"):
            yield Source.request
        if max(count, math.prod(rewriter.widths)) > limits.COMPOSITIONS:
            break
        while picks and picks[-1] + 1 == rewriter.widths[len(picks) - 1]:
            picks.pop()
        if not picks:
            return
        picks[-1] += 1
    raise UsageError(f"the sweeps and groups combine in more than {limits.COMPOSITIONS:,} ways; choose fewer.")


@contextlib.contextmanager
def errors_as_sentences() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Hydra's own deprecations are nothing that a user can act on
            yield
    except MissingMandatoryValue as error:
        raise UsageError(f"{error.full_key} is ???, so it needs a value; add {error.full_key}=VALUE.") from None
    except RecursionError:
        raise UsageError("the config's files or interpolations are nested too deeply; flatten them.") from None
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
        problem = re.split(r"\s*(?:full_key:|Config search path:|See https:)", str(cause))[0]
        problem = re.sub(r"^\w+ raised while resolving interpolation: ", "", problem).strip('"')
        problem = re.sub(r"\s+", " ", re.sub(r"(?<!:)\n\t", ", ", problem)).strip(" .")[:500] or type(cause).__name__
        if name := re.fullmatch(r"Interpolation key '([A-Z_0-9]+)' not found", problem):
            problem += f"; write ${{oc.env:{name[1]}}} for this shell's variable, or \\${{{name[1]}}} for the job's"
        key = getattr(cause, "full_key", None)
        what = f"resolve {key}" if key else "compose the config"
        raise UsageError(f"cannot {what}: {problem}{'' if problem.endswith('?') else '.'}") from None
