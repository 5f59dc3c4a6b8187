"""Errors that users can act on."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """The data or an option cannot be used. The message names the cause and the remedy.

    Examples
    --------
    >>> try:
    ...     smo.tl.niches(mdata, 0)
    ... except smo.InputError as error:
    ...     print(error)
    n_niches is 0. Choose from 1 to 800, the cells with neighbours, or None.
    """


class PluginError(InputError):
    """A modality plugin is missing, broken or written for another version of the contract."""


class TrainingError(RuntimeError):
    """Training could not go on."""

    #: The model as it was after the last finite step.
    model: object = None


def not_found(name: object, where: str, choices: Iterable[object], remedy: str = "") -> InputError:
    """Describe a missing key, with the nearest ones that exist."""
    by_lower_case = {str(choice).lower(): str(choice) for choice in choices}
    near = [by_lower_case[match] for match in get_close_matches(str(name).lower(), by_lower_case)]
    names = list(by_lower_case.values())
    if near:
        hint = f"Did you mean {' or '.join(map(repr, near))}?"
    elif names:
        hint = f"Choose from {', '.join(map(repr, names[:12]))}{', ...' if len(names) > 12 else ''}."
    else:
        hint = "It is empty."
    return InputError(f"{name!r} is not in {where}. {hint} {remedy}".rstrip())


def require_effects(given: object) -> None:
    """Go by its methods, since importing the class would import torch."""
    if not hasattr(given, "by_archetype"):
        raise InputError(f"Expected the result of spatial_effects, not {type(given).__name__}. Pass it as it is.")
