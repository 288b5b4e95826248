"""Keras layers for robot policies, and the losses that go with them. None remembers a call."""

from tensor2robot.layers.configurable import configurable_layer
from tensor2robot.layers.contrastive import (
    compute_embedding_contrastive_loss,
    triplet_semihard_loss,
)
from tensor2robot.layers.decoders import ActionDecoder, DiscreteDecoder, MSEDecoder
from tensor2robot.layers.density_decoders import MAFDecoder, MDNDecoder
from tensor2robot.layers.flow_matching import FlowMatchingDecoder
from tensor2robot.layers.pose_head import PoseHead
from tensor2robot.layers.pretrained.encoder import PretrainedEncoder
from tensor2robot.layers.resnet import ResNet
from tensor2robot.layers.snail import (
    AttentionBlock,
    CausalConv,
    CausallyMaskedSoftmax,
    DenseBlock,
    TCBlock,
)
from tensor2robot.layers.spatial_softmax import SpatialSoftmax
from tensor2robot.layers.temporal import TemporalEmbedding
from tensor2robot.layers.transformer import TransformerTrunk
from tensor2robot.layers.vision_tower import VisionTower
from tensor2robot.preprocessors.sentences import SentenceEncoder

__all__ = [
    "ActionDecoder",
    "AttentionBlock",
    "CausalConv",
    "CausallyMaskedSoftmax",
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
