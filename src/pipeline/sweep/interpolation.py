"""Where Hydra comes in: it composes the config from its three parts and resolves `${...}`."""

import re
import warnings
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from pipeline import resources
from pipeline.errors import UsageError
from pipeline.sweep.keys import GROUPS

_CHOSEN = "_chosen"  # the name under which what we have read is handed to Hydra


def resolved(content: dict[str, Any]) -> dict[str, Any]:
    try:
        store = ConfigStore.instance()
        for group in GROUPS:
            store.store(_CHOSEN, content[group], group=group)
        rest = {key: value for key, value in content.items() if key not in GROUPS}
        store.store(_CHOSEN, rest, group="sweep", package="_global_")
        with warnings.catch_warnings(), hydra.initialize_config_dir(str(resources.CONF), "shardsweep", "1.3"):
            warnings.simplefilter("ignore")  # Hydra's own deprecations are nothing that a user can act on
            choices = [f"cluster={_CHOSEN}", f"target={_CHOSEN}", f"+sweep={_CHOSEN}"]
            config = hydra.compose("config", choices, return_hydra_config=True)
            HydraConfig.instance().set_config(config)  # for ${hydra:runtime.cwd}
            own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
            with open_dict(own):
                result: Any = OmegaConf.to_container(own, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise UsageError(f"{error.full_key} is ???, so it needs a value; add {error.full_key}=VALUE.") from None
    except (HydraException, OmegaConfBaseException, ValueError, RecursionError) as error:
        raise UsageError(_sentence(error)) from None
    return dict(result)


def _sentence(error: BaseException) -> str:
    cause = error.__cause__ if isinstance(error, HydraException) and error.__cause__ else error
    problem = (str(cause).strip().splitlines() or [type(cause).__name__])[0].rstrip(".")
    problem = re.sub(r"^\w+ raised while resolving interpolation: ", "", problem).strip('"')
    key = getattr(cause, "full_key", None)
    if name := re.fullmatch(r"Interpolation key '([A-Z_0-9]+)' not found", problem):
        problem += f"; write ${{oc.env:{name[1]}}} for this shell's variable, or \\${{{name[1]}}} for the job's"
    return f"cannot resolve {key or 'the config'}: {problem}."
