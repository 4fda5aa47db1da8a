"""`make bench`: speed and memory, in one table. It takes about 12 minutes on two idle cores."""

import itertools

from benchmarks import collection, replay_storage, training_speed
from benchmarks.common import show

show(itertools.chain(training_speed.rows(), collection.rows(), replay_storage.rows()))
