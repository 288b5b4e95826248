"""BC-Z's sentence encoder, which every model shares."""

from tensor2robot._text import SentenceEncoder

__all__ = ["SentenceEncoder"]
