"""Layers that torch lacks. Each draws its noise, or changes its state, in training mode only."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from distributed_rl.agent.linear import Linear, linear


class NoisyLinear(Linear):
    """Factorised noise (Fortunato et al. 2018): W + σ ⊙ f(ε_out) f(ε_in)ᵀ, f(x) = sign(x) √|x|.

    Each row of a batch gets its own noise, so a worker's environments explore independently.
    """

    def __init__(self, inputs: int, outputs: int, sigma: float) -> None:
        super().__init__(inputs, outputs)
        self.weight_sigma = nn.Parameter(torch.full_like(self.weight, sigma / inputs**0.5))
        self.bias_sigma = nn.Parameter(torch.full_like(self.bias, sigma / inputs**0.5))

    def forward(self, inputs: Tensor) -> Tensor:
        """[batch, ..., inputs] to [batch, ..., outputs]. IQN's samples of a row share its noise."""
        mean = super().forward(inputs)
        if not self.training:
            return mean
        sizes = [self.in_features, self.out_features]
        shape = (len(inputs), *[1] * (inputs.ndim - 2), sum(sizes))
        noise = torch.randn(shape, device=inputs.device)
        before, after = noise.abs().sqrt_().copysign_(noise).to(mean.dtype).split(sizes, -1)
        spread = linear(inputs * before, self.weight_sigma, self.bias_sigma)
        return torch.addcmul(mean, spread, after)


class SpectralConvolution(nn.Conv2d):
    """A 3×3 convolution whose weight is divided by its largest singular value (Miyato et al. 2018).

    Unlike torch's `spectral_norm`, it finds that value in float32 under autocast too. In bfloat16
    the layer's scale would jump by up to 0.8% between two updates.
    """

    direction: Tensor
    """The leading left singular vector. It is sent with the weights, so every copy agrees."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, kernel_size=3, padding=1)
        matrix = self.weight.detach().flatten(1)
        leading = torch.linalg.eigh(matrix @ matrix.T).eigenvectors[:, -1]
        self.register_buffer("direction", leading.reshape(-1, 1, 1, 1).clone())

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.conv2d(inputs, self.normalised_weight(), self.bias, padding=self.padding)

    def normalised_weight(self) -> Tensor:
        # Products and sums, because autocast would round a matrix product.
        direction = self.direction
        if self.training:  # one step of power iteration
            weight = self.weight.detach()
            direction = (weight * (weight * direction).sum(0)).sum((1, 2, 3), keepdim=True)
            direction = functional.normalize(direction, dim=0)
            self.direction.copy_(direction)
        return self.weight / torch.linalg.vector_norm((self.weight * direction).sum(0))


class Standardize(nn.Flatten):
    """Flattens, and gives each measurement mean 0 and variance 1 over all that was learned from.

    A feature that has only ever been 0 or 1, such as part of a one-hot code, stays as it is.
    """

    LIMIT = 10  # of an output, in standard deviations
    COUNTED_LIMIT = 100  # likewise, or one wild reading would flatten its feature for good
    MAX_COUNTED = 1e15  # float32 must hold the sum of a batch's squares

    batches: Tensor
    moments: Tensor
    """[3, features]: the mean, the variance, and the largest distance from both 0 and 1."""
    shift: Tensor
    scale: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("batches", torch.zeros(()))
        self.register_buffer("moments", torch.zeros(3, features))
        self.register_buffer("shift", torch.zeros(features))
        self.register_buffer("scale", torch.ones(features))

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = super().forward(inputs)
        if self.training and torch.is_grad_enabled():
            self._count_in(inputs)
        return (inputs - self.shift).mul_(self.scale).clamp_(-self.LIMIT, self.LIMIT)

    @torch.no_grad()
    def _count_in(self, inputs: Tensor) -> None:
        mean, variance, from_binary = self.moments
        weight = self.batches.add_(1).reciprocal()
        reach = torch.where(variance > 0, self.COUNTED_LIMIT * variance.sqrt(), self.MAX_COUNTED)
        counted = inputs.clamp(mean - reach, mean + reach)
        gaps = counted - counted[0]  # so that a constant has no variance, not even by rounding
        middle = gaps.mean(0)
        move = middle + counted[0] - mean
        variance.lerp_((gaps - middle).square_().mean(0) + (1 - weight) * move**2, weight)
        mean.addcmul_(move, weight)
        from_binary.clamp_(min=(inputs * (inputs - 1)).abs_().amax(0))
        is_measurement = from_binary > 0
        torch.mul(mean, is_measurement, out=self.shift)
        self.scale.copy_(torch.where(is_measurement, (variance + 1e-12).rsqrt(), 1))


class QuantileEmbedding(nn.Linear):
    """IQN's φ(τ) = ReLU(Σ_i cos(π i τ) w_i + b) (Dabney et al. 2018)."""

    frequencies: Tensor

    def __init__(self, cosines: int, features: int) -> None:
        super().__init__(cosines, features)
        self.register_buffer("frequencies", torch.pi * torch.arange(cosines), persistent=False)

    def forward(self, fractions: Tensor) -> Tensor:
        """[batch, samples] to [batch, samples, features]."""
        return super().forward((fractions[..., None] * self.frequencies).cos()).relu()
