import csv
from pathlib import Path

import numpy as np

from runner import coherence


class Output:
    def __init__(self, run, size=64, prefix=""):
        self.folder, self.prefix = Path(run, "coherence", f"batch_size_{size}"), prefix

    def __getitem__(self, name):
        return np.load(self.folder / f"{self.prefix}{name}", allow_pickle=False)

    def column(self, name, kind=float):
        with (self.folder / f"{self.prefix}diagnostics.csv").open() as file:
            return np.array([kind(row[name]) for row in csv.DictReader(file)])


def attempt(run, *flags):
    return coherence.main([f"--checkpoint_dir={run}", "--batch_size=64", *flags])


def analyse(run, *flags):
    assert attempt(run, *flags) == 0
    return Output(
        run,
        prefix="residual_"
        if any(f.startswith("--residual_td") and f[-1] != "0" for f in flags)
        else "",
    )


def coherence_q99_by_hand(features):
    """From the n x n projector, for features whose rank is not in doubt."""
    features = features.astype(np.float64)
    leverages = np.diag(features @ np.linalg.pinv(features, rcond=1e-7))
    return np.quantile(leverages, 0.99) / leverages.mean()


def perceptron(states, layers, bounds):
    """The hidden layers' activations, in plain NumPy. `layers` are (kernel, bias)."""
    low, high = np.array(bounds)
    hidden = [2 * (states[..., 0] - low) / (high - low) - 1]
    for kernel, bias in layers:
        hidden.append(np.maximum(hidden[-1] @ kernel + bias, 0))
    return hidden[1:]


def under_their_names(params):
    dense = [name for name in ("embedding", "dense_0", "head", "value_head") if name in params]
    renamed = {f"Conv_{index}": params[f"conv_{index}"] for index in range(3)}
    for index, layer in enumerate(params[name] for name in dense):
        if "bias_sigma" in layer:
            parts = {n if "sigma" in n else f"{n}_mu": values for n, values in layer.items()}
            renamed[f"NoisyNetwork_{index}"] = parts
        else:
            renamed[f"Dense_{index}"] = layer
    return {"params": renamed}
