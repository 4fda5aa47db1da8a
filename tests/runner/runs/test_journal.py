from pathlib import Path

import numpy as np

from runner.runs.journal import Journal


def test_the_last_two_saves_give_their_lists_back_whatever_happened_before():
    rng, folder, saves = np.random.default_rng(0), Path("checkpoints"), []
    journal, items = Journal(folder), []
    for save in range(150):
        items = items[rng.choice([0, 0, 1, 99]) :] + rng.integers(3, size=rng.integers(4)).tolist()
        match rng.integers(8) if save > 1 else None:
            case 0:
                rng.shuffle(items)
            case 1:  # Killed before the save was committed, and resumed.
                journal.write(save, {"items": ["lost"]})
                journal = Journal.read(folder, saves[-1][0], save - 1)
            case 2:
                (folder / f"journal.{save % 2}.jsonl").unlink()
        saves.append((journal.write(save, {"items": items}), list(items)))
        for number, (mark, expected) in list(enumerate(saves))[-2:]:
            assert Journal.read(folder, mark, number).lists == {"items": expected}
