"""Adam on one flat vector of weights.

Kept over torch's because it measures faster in a default fit (benchmarks/libraries.py): torch.optim first imports the
compiler stack, which costs more than its fused steps save.
"""

import torch
from torch import Tensor, nn

#: The defaults of torch's.
_DECAYS, _EPSILON = (0.9, 0.999), 1e-8


class Adam:
    def __init__(self, network: nn.Module, weight_decay: float) -> None:
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self.weight_decay = weight_decay
        self.weights = torch.cat([parameter.detach().ravel() for parameter in self.parameters])
        for parameter, part in zip(
            self.parameters, self.weights.split([p.numel() for p in self.parameters]), strict=True
        ):
            parameter.data = part.view(parameter.shape)
        #: Running means of the gradient and of its square.
        self.moments = self.weights.new_zeros(2, len(self.weights))

    def gradient(self) -> Tensor:
        # A batch that lacked a modality leaves its decoder without a gradient.
        return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).ravel() for p in self.parameters])

    def step(self, gradient: Tensor, learning_rate: float, n_steps_before: int) -> None:
        gradient = gradient.add(self.weights, alpha=self.weight_decay)
        mean = self.moments[0].lerp_(gradient, 1 - _DECAYS[0])
        square = self.moments[1].lerp_(gradient.square_(), 1 - _DECAYS[1])
        of_mean, of_square = (1 - decay ** (n_steps_before + 1) for decay in _DECAYS)
        self.weights.addcdiv_(mean, (square / of_square).sqrt_().add_(_EPSILON), value=-learning_rate / of_mean)
