"""The keys of an effects file. A change to them needs a migration in `_utils/formats.py`."""

import pandas as pd

from simvi_mo._utils.schema import Codec, Field, Schema, list_of, optional
from simvi_mo.effects.archetypes import Archetypes
from simvi_mo.effects.basis import Basis
from simvi_mo.effects.drivers import Drivers
from simvi_mo.effects.intervals import ArchetypeEffects
from simvi_mo.effects.patterns import Pattern, Patterns
from simvi_mo.effects.positivity import Positivity
from simvi_mo.effects.sums import EffectSums

_NAMES = Codec(lambda index: index.tolist(), pd.Index)
# With whichever columns it has, since users add their own.
_TABLE = Codec(
    lambda table: {"index": table.index.tolist(), "data": {name: table[name].to_numpy() for name in table}},
    lambda stored: pd.DataFrame(stored["data"], stored["index"]),
)
_TYPES = Codec(
    lambda types: {"codes": types.codes, "names": types.categories.tolist()},
    lambda stored: pd.Categorical.from_codes(stored["codes"], pd.Index(stored["names"], dtype=object)),
)
_PATTERN = Schema(Pattern, "start", "stop", "spacing", "basis", "features", "coefficients")
_PATTERNS = Schema(Patterns, Field("parts", list_of(_PATTERN)), "position", "piece", "strata")
_ARCHETYPE_EFFECTS = Schema(ArchetypeEffects, "slopes", "variance", "covariance", "classes", "usual", "typical")
_DRIVERS = Schema(
    Drivers, "names", "exposures", "cell_type", "driver", "degrees", "low", "high", "multiplicity", "form",
    "effect", "error", "log_pval", "partial_r2",
)  # fmt: skip
# As pairs, so that no column's name is taken for one of the archive's own keys.
_LABELS = Codec(
    lambda labels: [(key, _TYPES.dump(each)) for key, each in labels.items()],
    lambda stored: {key: _TYPES.load(each) for key, each in stored},
)

SUMS = Schema(
    EffectSums, Field("features", _NAMES), Field("types", _NAMES), "senders", "by_feature", "by_type",
    Field("drivers", _DRIVERS), "shared_error",
)  # fmt: skip

EFFECTS_FIELDS = (
    Field("table", _TABLE),
    Field("by_type", _TABLE),
    Field("cells", _NAMES),
    Field("features", _NAMES),
    Field("params"),
    Field("huber", Codec(list, tuple)),
    Field("archetypes", Schema(Archetypes, "points")),
    Field("weights", attribute="_weights"),
    Field("positivity", Schema(Positivity, "index", "continuous", "flagged"), attribute="_positivity"),
    Field("rows", attribute="_rows"),
    Field("cell_type", _TYPES, attribute="_cell_type"),
    Field("basis", Schema(Basis, "treatment", "moderators", "classes"), attribute="_basis"),
    Field("coefficients", attribute="_coefficients"),
    Field("patterns", _PATTERNS, attribute="_patterns"),
    Field("scale", attribute="_scale"),
    Field("contrasts", _ARCHETYPE_EFFECTS, attribute="_archetype_effects"),
    # As pairs, since JSON would turn the column numbers into text.
    Field("gaps", Codec(lambda gaps: list(gaps.items()), dict), attribute="_gaps"),
    Field("drivers", optional(_DRIVERS), attribute="_drivers"),
    Field("labels", _LABELS, attribute="_labels"),
)
