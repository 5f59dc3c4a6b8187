"""Check that a modality plugin keeps the contract."""

from collections.abc import Callable

from anndata import AnnData

from simvi_mo.plugin.contract import Modality
from simvi_mo.testing.checks import CHECKS, Check

__all__ = ["CHECKS", "Check", "check_modality", "parametrize_checks"]


def check_modality(modality: Modality | str, adata: AnnData) -> None:
    """Run every check in `CHECKS` on a modality.

    Parameters
    ----------
    modality
        An instance, or the name of an installed modality. It is not changed.
    adata
        Typical data for it, with at least 20 cells. Up to 300 are used, and it is not changed.

    Raises
    ------
    AssertionError
        With a line for each failed check.

    Examples
    --------
    >>> smo.testing.check_modality("protein", mdata["protein"][:100])
    """
    failures = []
    for check in CHECKS:
        try:
            check(modality, adata)
        except AssertionError as error:
            failures.append(str(error))
    if failures:
        raise AssertionError("\n- ".join([f"{len(failures)} of {len(CHECKS)} checks failed:", *failures]))


def parametrize_checks(test: Callable[..., None]) -> Callable[..., None]:
    """Make a pytest test run once for each of the `CHECKS`.

    Parameters
    ----------
    test
        A function with the argument ``check``.

    Returns
    -------
    The test, marked for pytest.

    Examples
    --------
    >>> @smo.testing.parametrize_checks
    ... def test_contract(check):
    ...     check("protein", mdata["protein"])
    """
    import pytest

    return pytest.mark.parametrize("check", CHECKS, ids=[check.name for check in CHECKS])(test)
