"""Push-T from people's demonstrations, with a flow head. It needs the extras `pusht` and `zarr`."""

from tensor2robot.research.pusht.experiment import run_pusht, run_pusht_image
from tensor2robot.research.pusht.model import PushTStateModel

__all__ = ["PushTStateModel", "run_pusht", "run_pusht_image"]
