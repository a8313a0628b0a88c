"""Classification of epithelium and stroma, after Sethi et al., J Pathol Inform 2016;7:17."""

from wsinorm.classify.api import apply, train
from wsinorm.classify.inference import epithelial_share
from wsinorm.classify.model import Model

__all__ = ["Model", "apply", "epithelial_share", "train"]
