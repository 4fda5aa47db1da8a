"""A whole buffer in Dopamine's files: what `ReplayBuffer.save` writes and `load` reads."""

from collections.abc import Collection
from typing import Any

import numpy as np

from replay.core import frames, transitions
from replay.core.rings import Rings
from replay.core.row_store import RowStore
from replay.dopamine import interchange


def files(attributes: dict[str, Any], rows: RowStore) -> dict[str, Any]:
    """The contents of each file by its name, for `interchange.write`."""
    timeouts, counts = np.flatnonzero(rows.kinds == transitions.FINAL), rows.rings.counts
    return {
        **attributes,
        **{interchange.column_file(name): array for name, array in rows.columns.items()},
        "add_count": np.array(attributes["add_count"]),
        interchange.EPISODE_ENDS: set(timeouts.tolist()) or None,
        interchange.STREAM_COUNTS: counts if len(counts) > 1 else None,
        interchange.FORGOTTEN: rows.rings.forgotten if rows.rings.forgotten.any() else None,
        interchange.PRIORITIES: None,
    }


def read(
    shard: interchange.Shard, names: Collection[str], like: RowStore
) -> tuple[dict[str, Any], RowStore]:
    """The attributes of these names, and the rows in a new store with the layout of `like`."""
    shard.require([*names, *map(interchange.column_file, like.columns)])
    attributes = {name: shard.read(name) for name in names}
    columns = {name: shard.read(interchange.column_file(name)) for name in like.columns}
    counts, timeouts = shard.stream_counts(), shard.episode_ends()
    attributes["add_count"] = int(counts.sum())

    rings = Rings(len(like.rings), like.rings.size)
    rows = RowStore(
        like.elements,
        rings,
        like.stack_size,
        compress=like.compress,
        columns=columns,
        num_streams=len(counts),
    )
    if rows.misfit:
        return attributes, rows
    rings.load_state({"counts": counts, "forgotten": shard.forgotten(counts)})
    is_unbroken = rings.oldest == rings.forgotten  # No row that counts has been overwritten.
    for slots, from_beginning in zip(rings.held(), is_unbroken, strict=True):
        rows.kinds[slots] = transitions.infer_kinds(
            columns["terminal"][slots],
            np.isin(slots, timeouts),
            rows.stack_size,
            from_beginning=from_beginning,
        )
    if rows.compress:
        dense = columns["observation"]
        rows.columns["observation"] = frames.CompressedFrames(
            frames.compress(dense), dense.shape[1:], dense.dtype, len(rings)
        )
    return attributes, rows
