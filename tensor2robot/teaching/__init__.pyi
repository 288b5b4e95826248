from .palettes import fit_color_parts
from .teacher import teach

__all__ = ["fit_color_parts", "teach"]
