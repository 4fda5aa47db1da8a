import shutil
from pathlib import Path

from runner import export
from tests.helpers import ROOT


def test_a_segment_that_is_missing_in_the_middle_is_named(capsys):
    shutil.copytree(ROOT / "tests/stored_runs/format_1", "run")
    assert export.main(["--replay_dir=run", "--out=whole"]) == 0
    assert "Warning" not in capsys.readouterr().err
    Path("run/replay/segment.2.safetensors").unlink()
    assert export.main(["--replay_dir=run", "--out=part"]) == 0
    assert "run/replay lacks segment 2," in capsys.readouterr().err
