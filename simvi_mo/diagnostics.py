"""Numbers on a fit, and a plain verdict."""

from __future__ import annotations

from dataclasses import dataclass
from math import isnan
from typing import NamedTuple

MAX_LATE_GAIN, MIN_SURROUNDINGS_Z, MAX_LEAK, MIN_BATCH_MIXING = 0.1, 4.0, 0.2, 0.6


class Doubt(NamedTuple):
    """What is amiss, what holds all the same, and what to do."""

    problem: str
    trusted: str = ""
    remedy: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, self))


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

    Examples
    --------
    >>> sorted(model.diagnostics().modality_shares["X_spatial"])
    ['atac', 'protein', 'rna']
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
        """Whether `late_gain` is at most 0.1."""
        return not self.late_gain > MAX_LATE_GAIN

    @property
    def surroundings_predict(self) -> bool:
        """Whether there is a response direction, or `surroundings_z` is above 4."""
        return self.n_directions > 0 or self.surroundings_z > MIN_SURROUNDINGS_Z

    @property
    def problems(self) -> list[str]:
        """For each failed check: what is amiss, what can still be trusted, and what to do."""
        return list(map(str, doubts_about(self)))

    @property
    def ok(self) -> bool:
        """Whether there are no `problems`."""
        return not self.problems

    @property
    def verdict(self) -> str:
        """The `problems`, or a sentence that says there are none."""
        passed = "The fit looks sound: its loss is level, surroundings predict cells, and little leaks into identity."
        return " ".join(self.problems) or passed

    def numbers(self) -> dict[str, float]:
        """Give the numbers that apply, by a readable name.

        Examples
        --------
        >>> "batch mixing (1 is complete)" in model.diagnostics().numbers()
        True
        """
        return {name: value for name, value, _ in checks_of(self)}

    def __repr__(self) -> str:
        lines = (f"  {name}: {value:.3g}{limit and f' (passes if {limit})'}" for name, value, limit in checks_of(self))
        return "\n".join([self.verdict, *lines])


def checks_of(found: Diagnostics) -> list[tuple[str, float, str]]:
    """Give the name, value and limit of each number that applies."""
    checks = [
        ("share of the loss's fall in the last fifth of training", found.late_gain, f"at most {MAX_LATE_GAIN}"),
        ("held-out gain from surroundings (nats per cell)", found.surroundings_gain, ""),
        (
            "held-out gain over its standard error",
            found.surroundings_z,
            f"above {MIN_SURROUNDINGS_Z:g}, or with a direction",
        ),
        ("response directions clear of noise", found.n_directions, "at least 1, or with such a gain"),
        ("leak into the intrinsic embedding (R²)", found.leak, f"at most {MAX_LEAK}"),
        ("batch mixing (1 is complete)", found.batch_mixing, f"at least {MIN_BATCH_MIXING}"),
    ]
    for embedding, shares in found.modality_shares.items():
        checks += [
            (f"share of {name} in the {embedding.removeprefix('X_')} embedding", share, "")
            for name, share in shares.items()
            if len(shares) > 1
        ]
    return [check for check in checks if not isnan(check[1])]


def doubts_about(
    found: Diagnostics, *, command: bool = False, epochs: object = "N", weight: object = 60
) -> list[Doubt]:
    """Word the remedies for Python or for the `command`, suggesting these `epochs` and this penalty `weight`."""

    def again(name: str, value: object, *, in_config: bool = True) -> str:
        if command:
            return f"repeat simvi-mo run with --{name.replace('_', '-')} {value}"
        return f"repeat smo.fit with {f'config=smo.Config({name}={value})' if in_config else f'{name}={value!r}'}"

    doubts = {
        Doubt(
            "Training had not converged.",
            "P-values hold, as they come from linear models, but embeddings, niches and groups may still move.",
            f"To train for longer, {again('epochs', epochs)}.",
        ): not found.converged,
        Doubt(
            "Surroundings do not predict a cell's profile as a whole, so the spatial embedding is mostly noise.",
            "The tests of single features hold, and can still find a response of a few.",
            "If you expected more, check that the positions belong to these cells, and name the sections: "
            f"{again('library_key', 'COLUMN', in_config=False)}.",
        ): not found.surroundings_predict,
        Doubt(
            f"The intrinsic embedding, which should say only what a cell is, also holds {found.leak:.0%} of what its "
            f"surroundings do (limit: {MAX_LEAK:.0%}).",
            "P-values and drivers hold, as they are not adjusted for it, but clusters made from it may follow place.",
            f"Before you cluster it, {again('penalty_weight', weight)}.",
        ): found.leak > MAX_LEAK,
        Doubt(
            f"Like cells of different batches stay apart in the intrinsic embedding (mixing: {found.batch_mixing:.2f}, "
            f"limit: {MIN_BATCH_MIXING}).",
            "The tests hold, as they compare cells within a batch, but a group or niche may stand for a batch.",
            "Check that each occurs in several batches, and give cell types if you have them: "
            f"{again('labels_key', 'COLUMN', in_config=False)}.",
        ): found.batch_mixing < MIN_BATCH_MIXING,
    }
    return [doubt for doubt, failed in doubts.items() if failed]
