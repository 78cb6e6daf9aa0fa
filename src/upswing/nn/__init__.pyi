from .communication import Communication
from .embedding import EmbeddingSum

__all__ = ["Communication", "EmbeddingSum"]
