"""The keys of an effects file. A change to them needs a migration in `_utils/formats.py`."""

import pandas as pd

from simvi_mo._utils.schema import Codec, Field, Schema
from simvi_mo.effects.archetypes import Archetypes
from simvi_mo.effects.design import Basis
from simvi_mo.effects.intervals import ArchetypeEffects
from simvi_mo.effects.positivity import Positivity

_NAMES = Codec(lambda index: index.tolist(), pd.Index)
# With whichever columns it has, since users add their own.
_TABLE = Codec(
    lambda table: {"index": table.index.tolist(), "data": {name: table[name].to_numpy() for name in table}},
    lambda stored: pd.DataFrame(stored["data"], stored["index"]),
)
_ARCHETYPE_EFFECTS = Schema(ArchetypeEffects, "slopes", "variance", "covariance", "classes", "usual", "typical")

EFFECTS_FIELDS = (
    Field("table", _TABLE),
    Field("cells", _NAMES),
    Field("features", _NAMES),
    Field("params"),
    Field("huber", Codec(list, tuple)),
    Field("archetypes", Schema(Archetypes, "points")),
    Field("weights", attribute="_weights"),
    Field("positivity", Schema(Positivity, "index", "continuous", "flagged"), attribute="_positivity"),
    Field("rows", attribute="_rows"),
    Field("basis", Schema(Basis, "treatment", "moderators", "classes"), attribute="_basis"),
    Field("coefficients", attribute="_coefficients"),
    Field("scale", attribute="_scale"),
    Field("contrasts", _ARCHETYPE_EFFECTS, attribute="_archetype_effects"),
    # As pairs, since JSON would turn the column numbers into text.
    Field("gaps", Codec(lambda gaps: list(gaps.items()), dict), attribute="_gaps"),
)
