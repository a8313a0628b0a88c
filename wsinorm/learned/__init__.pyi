from .api import distil as distil
from .api import train as train
from .inference import apply_model as apply_model
from .inference import load_model as load_model
from .settings import Training as Training
