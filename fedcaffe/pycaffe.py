"""A stand-in for pycaffe, under the name that users import."""

import sys
from typing import TYPE_CHECKING

from fedcaffe.engines.pytorch import stand_in

if TYPE_CHECKING:
    from fedcaffe.engines.pytorch.stand_in import *  # noqa: F403

sys.modules[__name__] = stand_in
