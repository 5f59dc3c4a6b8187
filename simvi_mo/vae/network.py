"""Fusion of modalities, the intrinsic and spatial encoders, and the shared part of the decoder."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from simvi_mo.config import Config
from simvi_mo.plugin.decoders import cell_log_prob
from simvi_mo.vae.attention import NeighbourAttention
from simvi_mo.vae.batches import Batch
from simvi_mo.vae.rings import RingEncoder


@dataclass
class Posterior:
    mean: Tensor
    log_variance: Tensor

    def draw(self) -> Tensor:
        return self.mean + torch.randn_like(self.mean) * (0.5 * self.log_variance).exp()

    def kl(self, prior_mean: Tensor | float = 0.0) -> Tensor:
        return 0.5 * ((self.mean - prior_mean).square() + self.log_variance.exp() - self.log_variance - 1).sum(1)


class Network(nn.Module):
    """The model. Modalities differ only in the encoder and decoder that each one brings."""

    def __init__(
        self,
        config: Config,
        encoders: list[nn.Module],
        decoders: list[nn.Module],
        *,
        n_covariates: list[int],
        n_batches: int,
        n_groups: int,
        n_labels: int,
        n_treatment: int,
        n_anchor: int,
        n_components: int,
    ) -> None:
        super().__init__()
        self.config = config
        hidden, n_z, n_s = config.n_hidden, config.n_intrinsic, config.n_spatial
        self.encoders, self.decoders = nn.ModuleList(encoders), nn.ModuleList(decoders)
        shortcut = config.layers == "shortcut"
        norm = nn.LayerNorm(hidden) if shortcut else nn.Identity()
        self.body = nn.Sequential(norm, nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU())
        # The intrinsic mean and log-variance.
        self.heads = nn.Linear((1 + shortcut) * hidden, 2 * n_z)
        plain = nn.Sequential(nn.LayerNorm(config.n_decoder_hidden, elementwise_affine=False), nn.ReLU())
        self.activation = nn.LeakyReLU(0.2) if shortcut else plain
        self.attention = NeighbourAttention(n_z, 2 * n_s, config.self_query) if config.uses_attention else None
        self.context = nn.Parameter(torch.eye(n_treatment, 2 * n_s)) if config.wide_context else None
        self.rings = RingEncoder(n_groups, n_treatment, 2 * n_s) if config.response_weight else None
        self.response = nn.Linear(n_s, n_components) if config.response_weight else None
        self.trunk = nn.Linear(n_z + n_s, config.n_decoder_hidden)
        self.by_covariate = nn.ParameterList(torch.zeros(n, config.n_decoder_hidden) for n in n_covariates)
        # Each table's last row serves code -1.
        self.encoder_batch = None if config.encode_components else nn.Parameter(torch.zeros(n_batches + 1, hidden))
        self.decoder_batch = nn.Parameter(torch.zeros(n_batches + 1, config.n_decoder_hidden))
        self.group_mean = nn.Parameter(torch.zeros(n_groups, n_z))
        self.label_mean = nn.Parameter(torch.zeros(n_labels + 1, n_z))
        self.anchor = nn.Linear(n_s, n_anchor)
        self.classifier = nn.Linear(n_z, n_labels) if n_labels else None

    def encode(self, batch: Batch, permutation_rate: float = 0.0) -> tuple[Posterior, Posterior, Tensor]:
        """Give the intrinsic and spatial posteriors of the batch's cells, and any attention weights."""
        fused = self._fuse(batch, permutation_rate)
        hidden = torch.cat([fused, self.body(fused)], 1) if self.config.layers == "shortcut" else self.body(fused)
        mean, log_variance = self.heads(hidden).chunk(2, 1)
        pooled, weights = mean.new_zeros(batch.n_cells, 2 * self.config.n_spatial), mean.new_zeros(batch.n_cells, 0)
        if self.attention is not None:
            pooled, weights = self.attention(mean, batch.neighbours)
        if self.rings is not None:
            pooled = pooled + self.rings(batch.rings, batch.treatment)
        if self.context is not None:
            pooled = pooled + batch.treatment @ self.context
        spatial_mean, spatial_log_variance = pooled.chunk(2, 1)
        intrinsic = Posterior(mean[: batch.n_cells], self._bounded(log_variance[: batch.n_cells]))
        return intrinsic, Posterior(spatial_mean, self._bounded(spatial_log_variance)), weights

    def log_likelihoods(self, batch: Batch, intrinsic: Tensor, spatial: Tensor) -> Tensor:
        """Give cells × modalities, zero where a modality is missing."""
        shared = self.shared_hidden(intrinsic, spatial, batch.batch[: batch.n_cells])
        columns = []
        for index, (decoder, target) in enumerate(zip(self.decoders, batch.targets, strict=True)):
            rows = batch.observed[: batch.n_cells, index].nonzero().squeeze(1)
            column = shared.new_zeros(batch.n_cells)
            if len(rows):
                hidden = (shared + batch.covariates[index] @ self.by_covariate[index])[rows]
                decoded = decoder(self.activation(hidden), target)
                column = column.index_add(0, rows, cell_log_prob(decoded, target).to(column.dtype))
            columns.append(column)
        return torch.stack(columns, 1)

    def shared_hidden(self, intrinsic: Tensor, spatial: Tensor, batch: Tensor) -> Tensor:
        """Give the decoders' common layer, before covariates and activation."""
        return self.trunk(torch.cat([intrinsic, spatial], 1)) + _rows(self.decoder_batch, batch)

    def prior_mean(self, batch: Batch) -> Tensor | float:
        if not self.config.group_prior:
            return 0.0
        return _rows(self.group_mean, batch.group) + _rows(self.label_mean, batch.label)

    def _bounded(self, log_variance: Tensor) -> Tensor:
        # The shift starts training with little sampling noise.
        return (log_variance - 2 * (self.config.layers == "shortcut")).clamp(-10, 4)

    def _fuse(self, batch: Batch, permutation_rate: float) -> Tensor:
        shown = batch.observed
        if self.training and len(self.encoders) > 1:
            kept = shown & (torch.rand(shown.shape, device=shown.device) >= self.config.modality_dropout)
            shown = torch.where(kept.any(1, keepdim=True), kept, shown)
        fused = 0.0 if self.encoder_batch is None else _rows(self.encoder_batch, batch.batch)
        for index, (encoder, values) in enumerate(zip(self.encoders, batch.inputs, strict=True)):
            if permutation_rate:
                values = permute_columns(values, permutation_rate)
            fused = fused + encoder(values) * shown[:, index, None]
        return torch.as_tensor(fused)


def permute_columns(values: Tensor, rate: float) -> Tensor:
    """Shuffle a share `rate` of the columns across cells, each in an order of its own."""
    chosen = (torch.rand(values.shape[1], device=values.device) < rate).nonzero()[:, 0]
    orders = torch.rand(len(chosen), len(values), device=values.device).argsort(1).T
    return values.index_copy(1, chosen, values[:, chosen].gather(0, orders))


def _rows(table: Tensor, codes: Tensor) -> Tensor:
    """Give ``table[codes]``. Plain indexing sums a large batch's gradients in an order that varies from run to run."""
    return table.index_select(0, codes % len(table))
