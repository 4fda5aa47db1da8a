import json
from pathlib import Path


def as_an_older_run(folder, *added_since):
    """Rewrites a run's description as a release without these settings would have left it."""
    run_json, config = Path(folder, "run.json"), Path(folder, "config.gin")
    description = json.loads(run_json.read_text())
    del description["settings_revision"]
    for name in added_since:
        del description["settings"][name]
    run_json.write_text(json.dumps(description))
    lines = config.read_text().splitlines(keepends=True)
    config.write_text("".join(line for line in lines if not line.startswith(added_since)))
