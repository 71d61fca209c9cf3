from .api.compare import compare as compare
from .api.fit import fit as fit
from .api.infer import infer as infer
from .api.run import Run as Run
from .api.score import score as score
from .core.errors import TiprayError as TiprayError
from .core.options import Compute as Compute
from .core.options import Evidence as Evidence
from .core.options import ModelSpec as ModelSpec
from .data.outputs import Outputs as Outputs
from .models.model import Model as Model
from .retraining.options import Training as Training
from .retraining.retrain import retrain as retrain
from .store.monitor import Monitor as Monitor
from .sweeps.options import Space as Space
from .sweeps.options import Strategy as Strategy
from .sweeps.sweep import sweep as sweep

__version__: str
