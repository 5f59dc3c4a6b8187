"""Read gene sets from a GMT file and test them for over-representation."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from scipy import stats

from simvi_mo._utils.files import PathLike, read_lines
from simvi_mo._utils.multiple_testing import adjust_pvalues
from simvi_mo.errors import InputError


def read_gene_sets(gmt: PathLike) -> dict[str, list[str]]:
    """Read lines of name, description and genes, separated by tabs."""
    gene_sets: dict[str, list[str]] = {}
    for number, line in enumerate(read_lines(gmt, "GMT"), 1):
        if not line.strip():
            continue
        name, *fields = (field.strip().strip('"') for field in line.split("\t"))
        if not fields:
            raise InputError(f"Line {number} of {gmt} has no tabs. A GMT line is a name, a description and genes.")
        if name in gene_sets:
            raise InputError(f"{gmt} lists the gene set {name!r} twice. Remove or rename one.")
        gene_sets[name] = [field.partition(",")[0] for field in fields[1:] if field]  # Enrichr writes GENE,weight
    if not any(gene_sets.values()):
        raise InputError(f"{gmt} holds no gene set. A GMT line is a name, a description and genes, separated by tabs.")
    return gene_sets


def over_representation(
    genes: Iterable[str], background: Iterable[str], gene_sets: Mapping[str, Iterable[str]], min_size: int
) -> pd.DataFrame:
    """Run a one-sided hypergeometric test for each set, matching names in any case."""
    universe = {str(gene).upper() for gene in pd.Series(list(background), dtype=object).dropna()}
    chosen = {str(gene).upper(): str(gene) for gene in pd.Series(list(genes), dtype=object).dropna()}
    if outside := sorted(chosen.keys() - universe):
        raise InputError(
            f"{len(outside):,} genes, such as {chosen[outside[0]]!r}, are not in the background. "
            "Give as background every gene that was tested."
        )
    members = {name: universe.intersection(str(gene).upper() for gene in listed) for name, listed in gene_sets.items()}
    members = {name: listed for name, listed in members.items() if len(listed) >= min_size}
    if not members:
        raise InputError(
            f"No gene set has {min_size} or more of the background's genes, which have names like "
            f"{min(universe, default='')!r}. Use gene sets with the same kind of names and species, or lower min_size."
        )
    found = [sorted(chosen[gene] for gene in listed & chosen.keys()) for listed in members.values()]
    n_found, sizes = np.array([len(each) for each in found]), np.array([len(each) for each in members.values()])
    pvalues = stats.hypergeom.sf(n_found - 1, len(universe), sizes, len(chosen))
    table = {
        "log2_enrichment": np.log2((n_found + 0.5) / (sizes * len(chosen) / len(universe) + 0.5)),
        "pval": pvalues,
        "qval": adjust_pvalues(pvalues),
        "n_genes": n_found,
        "size": sizes,
        "genes": [", ".join(each) for each in found],
    }
    return pd.DataFrame(table, index=pd.Index(list(members), name="pathway")).sort_values("pval", kind="stable")
