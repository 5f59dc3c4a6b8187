"""Numbers on a fit, and a plain verdict."""

from __future__ import annotations

from dataclasses import dataclass
from math import isnan

MAX_LATE_GAIN, MIN_SURROUNDINGS_Z, MAX_LEAK, MIN_BATCH_MIXING = 0.1, 4.0, 0.2, 0.6


@dataclass(repr=False)
class Diagnostics:
    """Whether a fit can be trusted. A number is NaN where it does not apply.

    Attributes
    ----------
    late_gain
        The held-out loss's fall over the last fifth of training, as a share of its fall since the first tenth.
    surroundings_gain, surroundings_z
        Nats per held-out cell by which its own surroundings predict it better than those of another cell of its group,
        and that gain over its standard error across tiles.
    n_directions
        Response directions that stood clear of noise.
    leak
        The mean within-group R² of those directions from the intrinsic embedding.
    batch_mixing
        The share of intrinsic neighbours from another batch, over the share expected within the cell's group.
    modality_shares
        For each embedding, each modality's share of the change that hiding it causes.
    """

    late_gain: float
    surroundings_gain: float
    surroundings_z: float
    n_directions: int
    leak: float
    batch_mixing: float
    modality_shares: dict[str, dict[str, float]]

    @property
    def converged(self) -> bool:
        return not self.late_gain > MAX_LATE_GAIN

    @property
    def surroundings_predict(self) -> bool:
        return self.n_directions > 0 or self.surroundings_z > MIN_SURROUNDINGS_Z

    @property
    def problems(self) -> list[str]:
        checks = [
            (not self.converged, "Training had not converged: raise Config.epochs."),
            (not self.surroundings_predict, "Surroundings do not predict cells, so X_spatial is mostly noise."),
            (self.leak > MAX_LEAK, "Space leaks into X_intrinsic, which shrinks effects: raise Config.penalty_weight."),
            (self.batch_mixing < MIN_BATCH_MIXING, "Batches stay apart in X_intrinsic: compare them with care."),
        ]
        return [message for failed, message in checks if failed]

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def verdict(self) -> str:
        passed = "The fit looks sound: it converged, surroundings predict cells, and little space leaks into identity."
        return " ".join(self.problems) or passed

    def numbers(self) -> dict[str, float]:
        """Give the numbers that apply, by a readable name."""
        numbers = {
            "share of the loss's fall in the last fifth of training": self.late_gain,
            "held-out gain from surroundings (nats per cell)": self.surroundings_gain,
            "held-out gain over its standard error": self.surroundings_z,
            "response directions clear of noise": self.n_directions,
            "leak into the intrinsic embedding (R²)": self.leak,
            "batch mixing (1 is complete)": self.batch_mixing,
        }
        for embedding, shares in self.modality_shares.items():
            numbers |= {f"share of {name} in {embedding}": share for name, share in shares.items() if len(shares) > 1}
        return {name: value for name, value in numbers.items() if not isnan(value)}

    def __repr__(self) -> str:
        return "\n".join([self.verdict, *(f"  {name}: {value:.3g}" for name, value in self.numbers().items())])
