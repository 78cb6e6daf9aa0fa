from .communication import Communication
from .inputs import EmbeddingSum

__all__ = ["Communication", "EmbeddingSum"]
