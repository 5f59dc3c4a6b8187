"""Regress features on each driver beside a smooth field of unknown size and scale. See docs/driver-statistics.md."""

from __future__ import annotations

from dataclasses import dataclass, fields

import numpy as np
from scipy import special

from simvi_mo._utils.arrays import chunks, column_dots, cross, demean, indicator, levels
from simvi_mo._utils.products import normal_tail, product
from simvi_mo.effects.bands import Bands, band_products, band_squares
from simvi_mo.effects.cell_type import CellType, Residuals
from simvi_mo.effects.evidence import AMBIENT_ERROR, SPILL_ERROR
from simvi_mo.effects.exposures import Terms
from simvi_mo.effects.nuisance import orthonormal

#: A field's variance falls with this power of the patch size below its scale, as a Matérn field's of smoothness 1 does.
SPECTRAL_SLOPE = 2
#: The prior probability of no field. At a half, one in five clear responses to a smooth exposure is lost to the doubt.
NO_FIELD = 0.8
#: Two smooth patterns' products in adjacent samplet bands correlate at about 0.4, which doubles their sum's variance.
ADJACENT_BANDS = 2
#: A band's own variance is shrunk to the spectrum's as if by this many dimensions, since the coarsest have only three.
PRIOR_DIMENSIONS = 2
#: Chance seldom gives a band over the first of these times the spectrum's variance or, from that many dimensions, under
#: the second.
CLEAR_EXCESS, CLEAR_DEFICIT, ENOUGH_DIMENSIONS = 3, 0.4, 16
#: A driver is held fixed for the others from this p-value, which chance gives to one in 50 rows of 20 drivers.
CLEAR = 0.001
#: More than these are seldom told apart, and each costs another pass.
MAX_HELD = 3
#: A further driver must have this share of its variance apart from those held, or it is one of them in another form.
MIN_DISTINCT = 0.3
#: A type's share among its own neighbours mirrors the others', so it must be this much likelier, in log units.
OWN_TYPE_PENALTY = 3
#: The error of the ambient signal is spread over about this many patterns of neighbours, so one driver gets a part.
AMBIENT_DIRECTIONS = 4
#: Borders between strata within a piece are modelled for this many. The steps between more pass for a field.
_MODELLED_STRATA = 16
#: What a subtraction in float32 leaves below this share is rounding error.
_ROUNDING = 1e-5
#: Spectra × terms × features at once, which stays in the processor's cache.
_VALUES_AT_ONCE = 200_000


@dataclass(frozen=True, eq=False)
class DriverFits:
    """Drivers × features."""

    #: The likeliest form, and the log of its marginal likelihood, up to a constant for each feature.
    form: np.ndarray
    evidence: np.ndarray
    #: The change over the form's range, and its posterior standard deviation.
    effect: np.ndarray
    error: np.ndarray
    #: The part of that which allows for a wrong model of spill-over.
    shared_error: np.ndarray
    #: Corrected for the choice of form. NaN for a driver that cannot be told from those held.
    log_pval: np.ndarray
    #: Of the outcome with the driver, and the share of the driver's variance that those held leave.
    partial_r2: np.ndarray
    distinct: np.ndarray

    def put(self, where: tuple[np.ndarray | slice, np.ndarray], other: DriverFits, source: object = ...) -> None:
        for each in fields(self):
            getattr(self, each.name)[where] = getattr(other, each.name)[source]


@dataclass(frozen=True, eq=False)
class _Sums:
    """All that the regressions need of some features, which are on the last axis."""

    #: By band: products with the terms, with the covariates, and with themselves.
    with_terms: np.ndarray
    with_covariates: np.ndarray
    squares: np.ndarray
    #: By term: a factor on the slope's variance, a variance to add, and the share of the term in measured cells.
    inflation: np.ndarray
    misfit: np.ndarray
    coverage: np.ndarray

    def __getitem__(self, features: np.ndarray | slice) -> _Sums:
        return _Sums(*(each[..., features] for each in vars(self).values()))


class DriverRegression:
    """All that the features of one cell type share."""

    def __init__(self, cell_type: CellType, terms: Terms) -> None:
        nuisance, geometry = cell_type.nuisance, cell_type.cohort.geometry
        position, piece = geometry.layout[cell_type.rows], cross(geometry.piece[cell_type.rows])
        self.drivers, self.low, self.high, self._nuisance = terms.drivers, terms.low, terms.high, nuisance
        self.degrees = nuisance.degrees - 1
        self._penalty = OWN_TYPE_PENALTY * (terms.drivers == terms.own_type)[:, None]
        self.columns = terms.adjusted(nuisance)
        squares = column_dots(self.columns, self.columns)
        live = squares > 0
        #: The length of each term in units of its range. `columns` have length 1.
        self.length = np.where(live, np.sqrt(squares), np.inf).astype(np.float32)
        self.columns /= self.length
        self._fourth_powers = column_dots(*[np.square(self.columns)] * 2)[:, None]
        #: Drivers × forms: among how many forms of like odds it is chosen. All 0 for a driver that is not tested.
        self.multiplicity = (live.reshape(terms.low.shape) @ terms.odds)[:, None] / terms.odds
        self._log_odds = np.log(terms.odds)[:, None]

        self._bands = bands = Bands(position, piece)
        largest = np.argsort(-nuisance.sizes, kind="stable")[:_MODELLED_STRATA]
        borders = orthonormal(demean(indicator(nuisance.strata)[:, largest].toarray(), piece))
        #: The terms and then the covariates, by band.
        self._design = bands.split(np.hstack([self.columns, borders, nuisance.axes]))
        among, n_terms = band_products(self._design, self._design), len(squares)
        self._among_terms, self._terms_with_covariates = among[:, :n_terms, :n_terms], among[:, n_terms:, :n_terms]
        covariates_by_band, own_squares = among[:, n_terms:, n_terms:], among.diagonal(0, 1, 2)
        modelled = own_squares[:, n_terms : n_terms + borders.shape[1]].sum(1)
        dimensions = (bands.dimensions - bands.shares(nuisance.strata_axes) + modelled).clip(0)

        variance, log_prior = _spectra(bands.sizes)
        self._weights = (1 / variance).astype(np.float32)
        scales, axes = np.linalg.eigh(np.tensordot(1 / variance, covariates_by_band, 1))
        scales = scales.clip(1e-12)
        self._whitening = (axes / np.sqrt(scales)[:, None]).transpose(0, 2, 1).astype(np.float32)
        self._log_prior = log_prior - (np.log(variance) @ dimensions + np.log(scales).sum(1)) / 2
        self._by_covariates = self._whitened(self._terms_with_covariates)
        by_band = own_squares[:, :n_terms] + np.float32(1e-30)
        whole = self._weights @ by_band
        self._information = whole - np.square(self._by_covariates).sum(1)
        self._least_information = (_ROUNDING * whole + 1e-17)[:, :, None]
        # A covariate adds its own noise to a smooth term, which would hide how smooth that is.
        slopes = np.linalg.pinv(covariates_by_band.astype(float), 1e-6, hermitian=True) @ self._terms_with_covariates
        roomy = bands.dimensions[:, None] > 4 * covariates_by_band.shape[1]
        overlap = bands.overlap(by_band - roomy * (self._terms_with_covariates * slopes).sum(1))
        # Unlike a neighbour's share, an exposure can lie in a few bands, and the field's variance there decides.
        self._of_exposures = bool(cell_type.cohort.problem.exposures)
        self._band_overlap, self._dimensions = overlap, dimensions
        self._overlap = (1 + ((variance - 1) / variance**2) @ (by_band * (overlap - 1)) / whole).astype(np.float32)

    @classmethod
    def of(cls, cell_type: CellType) -> DriverRegression | None:
        """Give None if the type has too few cells, or no driver varies among those that can be compared."""
        if not cell_type.large_enough or not len((terms := cell_type.terms()).drivers):
            return None
        regression = cls(cell_type, terms)
        return regression if regression.multiplicity.any() else None

    def __call__(self, residuals: Residuals) -> DriverFits:
        """Estimate each driver with the clearest others held fixed, which are found one by one."""
        sums, n_forms = self._sums(residuals), self.low.shape[1]
        held = np.full((MAX_HELD, sums.squares.shape[1]), -1)
        fits, active = self._fit(sums, held[:0]), np.arange(held.shape[1])
        for step in range(MAX_HELD):
            clear = (fits.log_pval[:, active] < np.log(CLEAR)) & (fits.distinct[:, active] > MIN_DISTINCT)
            best = np.where(clear, fits.evidence[:, active], -np.inf).argmax(0)[clear.any(0)]
            if not len(active := active[clear.any(0)]):
                break
            held[step, active] = best * n_forms + fits.form[best, active]
            fits.put((slice(None), active), self._fit(sums[active], held[: step + 1, active]))
        for count in range(1, MAX_HELD + 1):
            features = np.flatnonzero((held >= 0).sum(0) == count)
            for step in range(count if len(features) else 0):
                driver, others = held[step, features] // n_forms, np.delete(held[:count, features], step, 0)
                fits.put((driver, features), self._fit(sums[features], others), (driver, np.arange(len(features))))
        return fits

    def _sums(self, residuals: Residuals) -> _Sums:
        values, observed, columns = residuals.values, residuals.observed, self.columns
        parts = self._bands.split(values)
        with_terms, with_covariates = np.split(band_products(self._design, parts), [columns.shape[1]], 1)
        squares = band_squares(parts)
        slopes, total, column_squares = with_terms.sum(0), squares.sum(0) + 1e-30, np.square(columns)
        # Sparse counts vary most where they are highest, so errors are weighed by where they fall (White 1980).
        weighed = product(column_squares.T, np.square(values))
        weighed -= 2 * slopes * product((column_squares * columns).T, values)
        weighed += np.square(slopes) * self._fourth_powers
        inflation = (weighed * len(values) / (total - np.square(slopes)).clip(1e-6 * total)).clip(1)
        misfit, coverage = np.zeros_like(slopes), np.ones_like(slopes)
        if residuals.spilled is not None:
            misfit += np.square(SPILL_ERROR * product(columns.T, residuals.spilled))
            misfit += len(values) * np.square(AMBIENT_ERROR * residuals.ambient_step) / AMBIENT_DIRECTIONS  # type: ignore[operator]
        if observed is not None:
            coverage = product(column_squares.T, observed)
            counts = (self._nuisance.members @ observed).clip(1)
            for (_, rows), count in zip(levels(self._nuisance.strata), counts, strict=True):
                coverage -= np.square(columns[rows].T @ observed[rows]) / count
        return _Sums(with_terms, with_covariates, squares, inflation, misfit, coverage)

    def _fit(self, sums: _Sums, held: np.ndarray) -> DriverFits:
        """`held` is terms × features."""
        parts = chunks(held.shape[1], max(_VALUES_AT_ONCE // self._information.size, 1))
        found = [self._fit_few(sums[part], held[:, part]) for part in parts]
        return DriverFits(*map(np.hstack, zip(*found, strict=True)))

    def _fit_few(self, sums: _Sums, held: np.ndarray) -> tuple[np.ndarray, ...]:
        """Work on arrays of spectra × terms × features, and then on the likeliest form of each driver."""
        information, scores, squares, log_prior = self._given(sums, held)
        degrees, shape = max(self.degrees - len(held), 3), (*self.low.shape, held.shape[1])
        usable = (information[0] > 1e-3) & (sums.coverage > 1e-3)
        usable.reshape(shape)[held // shape[1], :, np.arange(shape[2])] = False
        posterior, evidence = _posterior(information, scores, squares, log_prior, degrees)
        evidence = np.where(usable, evidence, -np.inf).reshape(shape) + self._log_odds
        form = evidence.argmax(1)
        term = np.arange(shape[0])[:, None] * shape[1] + form

        def chosen(values: np.ndarray) -> np.ndarray:
            at = term * values.shape[-1] + np.arange(values.shape[-1])
            return values.reshape(*values.shape[:-2], -1).take(at, -1)

        information, scores, posterior, usable = map(chosen, (information, scores, posterior, usable))
        posterior /= posterior.sum(0)
        slope = scores / information
        variance = np.maximum(squares[:, None] - slope * scores, 1e-6 * squares[:, None]) / information
        variance *= self._overlap[:, term] * (chosen(sums.inflation) / (degrees - 2))
        if self._of_exposures:
            variance[1:] *= self._band_excess(sums, term, held, posterior[1:].argmax(0) + 1, degrees)
        misfit = chosen(sums.misfit)
        mean, error, pval = _mixture(posterior, slope, variance + (misfit + 1e-30), degrees)
        # Šidák's bound, for the choice among forms.
        log_pval = np.where(usable, np.log(-np.expm1(self.multiplicity.clip(1).take(term) * np.log1p(-pval))), np.nan)
        coverage = np.where(usable, chosen(sums.coverage), np.nan)
        partial_r2 = (np.square(mean) * information[0] / squares[0] / coverage).clip(0, 1 - 1e-6)
        unit = self.length[term] * coverage
        estimates = mean / unit, error / unit, np.sqrt(misfit) / unit
        return form, evidence.max(1) - self._penalty, *estimates, log_pval, partial_r2, information[0]

    def _band_excess(
        self, sums: _Sums, term: np.ndarray, held: np.ndarray, spectrum: np.ndarray, degrees: int
    ) -> np.ndarray:
        """Give drivers × features: the slope's variance by each band's own residuals, over that by the `spectrum`."""
        terms = np.stack(np.broadcast_arrays(term, *held), -1)
        weights = self._weights.T[:, spectrum].astype(np.float64)
        among = self._among_terms[:, terms[..., None], terms[..., None, :]].astype(np.float64)
        products = sums.with_terms[:, terms, np.arange(term.shape[1])[:, None]].astype(np.float64)
        inverse = np.linalg.pinv(np.einsum("bdf,bdfij->dfij", weights, among), _ROUNDING, hermitian=True)
        slopes = np.einsum("dfij,bdf,bdfj->dfi", inverse, weights, products)
        explained = (slopes * (2 * products - np.einsum("bdfij,dfj->bdfi", among, slopes))).sum(-1)
        left = weights * (sums.squares[:, None] - explained).clip(1e-30)
        ratio = (degrees * left / left.sum(0) + PRIOR_DIMENSIONS) / (self._dimensions + PRIOR_DIMENSIONS)[:, None, None]
        # The exposure takes much of the coarsest bands, so a clear excess in a finer one counts for them too.
        ratio = np.maximum(ratio, np.maximum.accumulate((ratio * (ratio > CLEAR_EXCESS))[::-1])[::-1])
        information = (among[..., 0, 0] + 1e-30) * weights
        by_noise, by_field = information * weights, information * (1 - weights) * self._band_overlap[:, term]
        modelled, parts = (by_noise + by_field).sum(0), by_field * ratio
        apart = parts.sum(0) + (ADJACENT_BANDS - 1) * parts[self._bands.n_coarse : -1].sum(0)
        # A field that is smoother than any spectrum has the same few patterns in all bands, so their errors add up.
        deficit = (ratio[self._dimensions > ENOUGH_DIMENSIONS] < CLEAR_DEFICIT).any(0)
        together = ((ratio > CLEAR_EXCESS).any(0) & deficit) * (np.square(np.sqrt(parts[:-1]).sum(0)) + parts[-1])
        return (((by_noise * ratio).sum(0) + np.maximum(apart, together)) / modelled).clip(1)

    def _given(self, sums: _Sums, held: np.ndarray) -> tuple[np.ndarray, ...]:
        """Give xᵀWx, xᵀWy, yᵀWy and each spectrum's log weight, with covariates and the `held` terms swept out."""
        scores, by_covariates = self._products(sums.with_terms, sums.with_covariates)
        whole = self._weights @ sums.squares.astype(np.float32)
        squares = whole - np.square(by_covariates).sum(1)
        information, log_prior = self._information[:, :, None], self._log_prior[:, None]
        swept: list[np.ndarray] = []
        for term in held:
            own = slice(None), term, np.arange(len(term))
            column, _ = self._products(self._among_terms[:, :, term], self._terms_with_covariates[:, :, term])
            for earlier in swept:
                column -= earlier * earlier[own][:, None]
            root = np.sqrt(column[own].clip(1e-12))
            column /= root[:, None]
            step = scores[own] / root
            scores, squares = scores - column * step[:, None], squares - np.square(step)
            information, log_prior = information - np.square(column), log_prior - np.log(root)
            swept.append(column)
        information = np.maximum(information, self._least_information)
        return information, scores, np.maximum(squares, _ROUNDING * whole + 1e-30), log_prior

    def _products(self, with_terms: np.ndarray, with_covariates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        by_covariates = self._whitened(with_covariates)
        products = np.tensordot(self._weights, with_terms, 1) - self._by_covariates.transpose(0, 2, 1) @ by_covariates
        return products, by_covariates

    def _whitened(self, with_covariates: np.ndarray) -> np.ndarray:
        return self._whitening @ np.tensordot(self._weights, with_covariates, 1)


def _posterior(
    information: np.ndarray, scores: np.ndarray, squares: np.ndarray, log_prior: np.ndarray, degrees: int
) -> tuple[np.ndarray, np.ndarray]:
    """Give the spectra's relative weights by restricted likelihood, and the log of their sum."""
    import torch  # whose logarithms and clamps are several times as fast as NumPy's

    base = log_prior - degrees / 2 * np.log(squares, dtype=np.float64)
    given = information, scores, -1 / squares[:, None], (base - base.max(0))[:, None]
    about, products, by_squares, prior = (torch.from_numpy(each).float() for each in given)
    # In place, as this is where most of the time goes.
    weights = products.square().div_(about).mul_(by_squares).clamp_min_(1e-6 - 1).log1p_()
    torch.add(prior, weights, alpha=-degrees / 2, out=weights).sub_(about.log(), alpha=0.5)
    highest = weights.amax(0)
    # The floor avoids subnormal numbers, which are slow.
    weights.sub_(highest).clamp_min_(-60).exp_()
    return weights.numpy(), (highest + weights.sum(0).log()).numpy()


def _mixture(weights: np.ndarray, slopes: np.ndarray, variances: np.ndarray, degrees: int) -> tuple[np.ndarray, ...]:
    """Give the mean, standard deviation and two-sided tail beyond zero of a mixture of normal distributions."""
    mean = (weights * slopes).sum(0)
    error = np.sqrt((weights * (variances + np.square(slopes - mean))).sum(0))
    tail = (weights * normal_tail(np.sign(mean) * slopes / np.sqrt(variances))).sum(0)
    # Never below Student's tail, which the interval uses. Wallace's (1959) transform is ten times as fast as it.
    normal = np.sqrt((degrees - 0.5) * np.log1p(np.square(mean / error, dtype=np.float64) / degrees))
    return mean, error, 2 * np.maximum(tail, special.ndtr(-normal)).clip(1e-300, 0.4999)


def _spectra(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give spectra × bands of variances in units of the noise, and their log prior. The first has no field."""
    spectra = [np.ones(len(sizes))]
    for scale in sizes[::2]:
        shape = (1 + scale / sizes) ** -SPECTRAL_SLOPE
        # From a field that is lost in the noise of the coarsest band to one that exceeds it in the finest.
        spectra += [1 + shape * 3.0**step for step in range(int(np.log(30 / shape[-1]) / np.log(3)) + 1)]
    prior = np.append(NO_FIELD, np.full(len(spectra) - 1, (1 - NO_FIELD) / (len(spectra) - 1)))
    return np.array(spectra), np.log(prior)
