"""The layers of a policy. The two named here can be used on their own."""

from upswing.nn.communication import Communication
from upswing.nn.embedding import EmbeddingSum

__all__ = ["Communication", "EmbeddingSum"]
