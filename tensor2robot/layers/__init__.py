"""Keras layers for robot policies, and the losses that go with them. None remembers a call."""

from tensor2robot.layers.color_parts import ColorParts
from tensor2robot.layers.configurable import configurable_layer
from tensor2robot.layers.contrastive import (
    compute_embedding_contrastive_loss,
    triplet_semihard_loss,
)
from tensor2robot.layers.decoders import (
    ActionDecoder,
    DiscreteDecoder,
    FlowMatchingDecoder,
    MAFDecoder,
    MDNDecoder,
    MSEDecoder,
)
from tensor2robot.layers.pretrained.encoder import PretrainedEncoder
from tensor2robot.layers.sequences import (
    AttentionBlock,
    CausalConv,
    DenseBlock,
    TCBlock,
    TemporalEmbedding,
)
from tensor2robot.layers.transformer import TransformerTrunk
from tensor2robot.layers.vision import PoseHead, ResNet, SpatialSoftmax, VisionTower
from tensor2robot.preprocessors.sentences import SentenceEncoder

__all__ = [
    "ActionDecoder",
    "AttentionBlock",
    "CausalConv",
    "ColorParts",
    "DenseBlock",
    "DiscreteDecoder",
    "FlowMatchingDecoder",
    "MAFDecoder",
    "MDNDecoder",
    "MSEDecoder",
    "PoseHead",
    "PretrainedEncoder",
    "ResNet",
    "SentenceEncoder",
    "SpatialSoftmax",
    "TCBlock",
    "TemporalEmbedding",
    "TransformerTrunk",
    "VisionTower",
    "compute_embedding_contrastive_loss",
    "configurable_layer",
    "triplet_semihard_loss",
]
