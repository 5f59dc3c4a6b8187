"""Where results live in a MuData or AnnData."""

from dataclasses import dataclass

from simvi_mo.errors import InputError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Slots:
    """The keys written by one fit. With ``key_added="b"``, each ends in ``_b``."""

    key_added: str | None = None

    def __post_init__(self) -> None:
        if "/" in str(self.key_added):
            raise InputError(f"key_added={self.key_added!r} could not be saved. Choose one without a slash.")

    def named(self, name: str) -> str:
        return f"{name}_{self.key_added}" if self.key_added else name

    def require_spared(self, spatial_key: str) -> None:
        if spatial_key in (self.intrinsic, self.spatial, self.niche):
            raise InputError(
                f"The embedding {spatial_key!r} would replace the coordinates. Move them to obsm['spatial'], or pass "
                "key_added."
            )

    @property
    def intrinsic(self) -> str:
        return self.named("X_intrinsic")

    @property
    def spatial(self) -> str:
        return self.named("X_spatial")

    @property
    def niche(self) -> str:
        return self.named("X_niche")

    @property
    def treatment(self) -> str:
        """obsm: the directions of the surroundings on which effects are estimated and tested."""
        return self.named("simvi_mo_treatment")

    @property
    def cells(self) -> str:
        """obsm: a table of each cell's library, batch, tile, identity group and per-modality covariates."""
        return self.named("simvi_mo_cells")

    @property
    def graph(self) -> str:
        """obsp: row i marks the neighbours of cell i."""
        return self.named("simvi_mo_connectivities")

    @property
    def record(self) -> str:
        """uns: settings, fitted preprocessing and the format version."""
        return self.named("simvi_mo")
