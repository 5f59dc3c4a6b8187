"""The default analysis: does a feature depend on anything about a cell's surroundings?"""

from __future__ import annotations

import numpy as np

from simvi_mo._utils.multiple_testing import cauchy_combination
from simvi_mo.effects.analysis import BlockAnalysis, TypeBlock
from simvi_mo.effects.cell_type import CellType, Residuals
from simvi_mo.effects.evidence import Evidence, gather_evidence, join_sources, learned_in_all_types
from simvi_mo.effects.patterns import EVEN_ODDS, fit_patterns

#: The treatment's fit counts half when it holds this share of all the evidence, on the scale of log p.
LEARNED_SHARE = 0.7


class SurroundingsAnalysis(BlockAnalysis):
    def can_test(self, cell_type: CellType) -> bool:
        return bool(cell_type.sources)

    def test(self, blocks: list[TypeBlock]) -> tuple[np.ndarray, np.ndarray]:
        for block in blocks:
            block.evidence = gather_evidence(block.cell_type, block.residuals) if block.cell_type.sources else None
            block.found |= _pvalues(block.cell_type, block.evidence, block.tested)
        pvalues = np.stack([block.found["pval"] for block in blocks])
        learned = np.stack([block.found.pop("learned") for block in blocks])
        found = [(block.cell_type, block.evidence, block.tested) for block in blocks if block.evidence]
        pooled = learned_in_all_types(found, pvalues.shape[1])
        return pooled, _weight_of_treatment(pvalues, learned, pooled)

    def retest(self, block: TypeBlock, residuals: Residuals) -> np.ndarray:
        return join_sources(block.cell_type, gather_evidence(block.cell_type, residuals).by_source)

    def add_patterns(self, block: TypeBlock, effects: np.ndarray) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        if block.evidence is None:
            return {}
        return fit_patterns(block.cell_type, block.residuals, block.evidence, block.tested, effects)

    def basis(self, code: int, number: int) -> tuple[int | None, np.ndarray | None]:
        source = self.cell_types[code].sources[number]
        return (source.reach, None) if source.origin == "field" else (None, source.kernel.by_column.T)


def _pvalues(cell_type: CellType, evidence: Evidence | None, tested: np.ndarray) -> dict[str, np.ndarray]:
    found = dict.fromkeys(["pval", "uncorrected", "learned"], np.full(len(tested), np.nan))
    if evidence is not None:
        found["pval"] = join_sources(cell_type, evidence.by_source)
        found["uncorrected"] = join_sources(cell_type, evidence.uncorrected_by_source)
        if cell_type.sources[0].origin == "learned":
            found["learned"] = evidence.by_source[0]
    return {name: np.where(tested, each, np.nan) for name, each in found.items()}


def _weight_of_treatment(pvalues: np.ndarray, learned: np.ndarray, pooled: np.ndarray) -> np.ndarray:
    """Its fit pools all types, so it is used only where it explains about as much as any source."""
    equal = np.ones(len(pvalues))
    own = cauchy_combination(np.stack([cauchy_combination(learned, equal), pooled]), np.ones(2))
    rival = np.minimum(cauchy_combination(pvalues, equal) ** LEARNED_SHARE, 5 * EVEN_ODDS)
    return np.nan_to_num(rival / (rival + own)).astype(np.float32)
