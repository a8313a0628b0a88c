"""The measures of Maji and Mahapatra (2020) and of Sethi et al. (2016), and a comparison of methods by them."""

from wsinorm.evaluate.api import compare
from wsinorm.evaluate.comparison import Study

__all__ = ["Study", "compare"]
