"""The names that release 0.2.0 gave to modules that have since moved, in all three packages.

Users' gin files, and the config.gin of their stored runs, import and bind by those names.
"""

import importlib
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType

_FOLDERS = {
    "agents.acting": "exploration",
    "agents.algorithms": "dqn iqn ppo pqn quantile rainbow rem",
    "agents.backend": "allocator xla",
    "agents.config": "settings",
    "agents.learning": "interventions learner losses optimizers",
    "agents.networks": "cpu_gradients impala layers",
    "agents.sources": "replay_source",
    "replay.core": "priorities",
    "replay.disk": "storage",
    "runner.analysis": "diagnostics",
    "runner.config": "agent_factory gin_statements plan",
    "runner.runs": "run_directory writing",
    "runner.training": "loop offline signals",
}
MOVED = {  # Old name -> today's.
    f"{folder.split('.')[0]}.{name}": f"{folder}.{name}"
    for folder, names in _FOLDERS.items()
    for name in names.split()
} | {"runner.session": "runner.training.trainer"}
_RELEASED = {new: old for old, new in MOVED.items()} | dict.fromkeys(
    ("agents.networks.nature", "agents.networks.vector"), "agents.networks"
)


def released_name(module: str) -> str:
    return _RELEASED.get(module, module)


def install() -> None:
    sys.meta_path.append(_Finder())


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
