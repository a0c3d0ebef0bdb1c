"""The trainable part of the reference model."""

from torch import Tensor, nn
from torch.nn import functional

from siteadapt.planner.networks.base import SegmentationNetwork

_WIDTH = 64
_CELL_WIDTH = 12
_DILATIONS = (1, 2)
_DROPOUT_PROBABILITY = 0.1


class Head(SegmentationNetwork):
    """Maps tokens to logits on a grid of `upsampling` cells along each side of a token.

    No layer normalises across positions, so an empty view cannot be amplified into a structure.
    """

    def __init__(self, token_channels: int, output_channels: int, upsampling: int) -> None:
        super().__init__()
        self.upsampling = upsampling
        self.dropout = nn.Dropout2d(_DROPOUT_PROBABILITY)
        self.projection = nn.Conv2d(token_channels, _WIDTH, 1)
        self.blocks = nn.ModuleList(
            nn.Conv2d(_WIDTH, _WIDTH, 3, padding=dilation, dilation=dilation)
            for dilation in _DILATIONS
        )
        self.expansion = nn.Conv2d(_WIDTH, _CELL_WIDTH * upsampling**2, 1)
        self.classifier = nn.Conv2d(_CELL_WIDTH, output_channels, 3, padding=1)

    def forward(self, x: Tensor, output_count: int = 1) -> list[Tensor]:
        return self.decode(self.encode(x))

    def encode(self, x: Tensor) -> list[Tensor]:
        features = self.projection(self.dropout(x))
        for block in self.blocks:
            features = features + block(functional.relu(features))
        return [features]

    def decode(self, skips: list[Tensor], output_count: int = 1) -> list[Tensor]:
        cells = functional.pixel_shuffle(self.expansion(skips[0]), self.upsampling)
        return [self.classifier(functional.relu(cells))]

    def get_hidden_weights(self) -> list[nn.Parameter]:
        weights = (layer.weight for layer in (self.projection, *self.blocks))
        return [weight for weight in weights if isinstance(weight, nn.Parameter)]
