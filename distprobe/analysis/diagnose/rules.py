"""The table of rules, with likelier root causes first. That order breaks ties between findings."""

from distprobe.analysis.diagnose.context import Rule
from distprobe.analysis.diagnose.flow import leaks
from distprobe.analysis.diagnose.numerics.non_finite import NON_FINITE
from distprobe.analysis.diagnose.numerics.precision import OVERFLOW_RISK, UNDERFLOW
from distprobe.analysis.diagnose.numerics.trends import GROWTH, SPIKE
from distprobe.analysis.diagnose.numerics.vanishing import VANISHING
from distprobe.analysis.diagnose.numerics.wrong_result import WRONG_RESULT
from distprobe.analysis.diagnose.ranks.missing import MISSING_RANK
from distprobe.analysis.diagnose.ranks.outliers import OUTLIER_RANK
from distprobe.analysis.diagnose.ranks.reduction import BAD_REDUCTION, STALE_GRADS
from distprobe.analysis.diagnose.ranks.replicas import REPLICA_DRIFT, UNSYNCED_GRADS
from distprobe.analysis.diagnose.resources.memory import MEMORY_GROWTH
from distprobe.analysis.diagnose.resources.speed import SLOW_LOADER, SLOW_RANK
from distprobe.analysis.diagnose.restarts.checkpoints import CHECKPOINT_MISMATCH, UNCHECKED_WEIGHTS
from distprobe.analysis.diagnose.restarts.resume import BAD_RESUME
from distprobe.analysis.diagnose.setup.accumulation import LOST_GRADIENTS, UNEVEN_WEIGHTING
from distprobe.analysis.diagnose.setup.gradient import WRONG_GRADIENT
from distprobe.analysis.diagnose.setup.labels import MASKED_LABELS, MISALIGNED_LABELS
from distprobe.analysis.diagnose.setup.loader import BAD_LOADER
from distprobe.analysis.diagnose.setup.modes import WRONG_MODE
from distprobe.analysis.diagnose.setup.objective import WRONG_OBJECTIVE
from distprobe.analysis.diagnose.setup.optimizer import (
    BAD_CLIPPING,
    OPTIMIZER_REBUILT,
    STEPPED_TWICE,
    TINY_UPDATES,
    WRONG_DECAY,
)
from distprobe.analysis.diagnose.setup.schedule import BAD_SCHEDULE
from distprobe.analysis.diagnose.setup.state import (
    FROZEN_HEAD,
    NOT_LOADED,
    ROUNDED_POSITIONS,
    UNINITIALISED,
    UNTIED,
)
from distprobe.analysis.diagnose.training.data import DUPLICATE_DATA, EMPTY_BATCH, REPLAYED_DATA
from distprobe.analysis.diagnose.training.initialisation import IDENTICAL_INIT
from distprobe.analysis.diagnose.training.learning import NO_GRADIENT, NOT_UPDATED

RULES: tuple[Rule, ...] = (
    WRONG_RESULT,
    UNINITIALISED,
    NOT_LOADED,
    MISALIGNED_LABELS,
    MASKED_LABELS,
    WRONG_OBJECTIVE,
    LOST_GRADIENTS,
    WRONG_GRADIENT,
    NON_FINITE,
    REPLICA_DRIFT,
    UNSYNCED_GRADS,
    CHECKPOINT_MISMATCH,
    BAD_RESUME,
    DUPLICATE_DATA,
    STALE_GRADS,
    BAD_CLIPPING,
    BAD_REDUCTION,
    MISSING_RANK,
    leaks.SAMPLE_LEAK,
    leaks.FUTURE_LEAK,
    leaks.DOCUMENT_LEAK,
    leaks.PADDING_LEAK,
    leaks.WRONG_MASK,
    leaks.IGNORED_INPUT,
    leaks.IGNORED_POSITIONS,
    BAD_SCHEDULE,
    STEPPED_TWICE,
    OPTIMIZER_REBUILT,
    UNTIED,
    FROZEN_HEAD,
    EMPTY_BATCH,
    BAD_LOADER,
    WRONG_MODE,
    leaks.DROPOUT_IN_EVAL,
    ROUNDED_POSITIONS,
    REPLAYED_DATA,
    TINY_UPDATES,
    UNEVEN_WEIGHTING,
    WRONG_DECAY,
    OVERFLOW_RISK,
    UNDERFLOW,
    OUTLIER_RANK,
    GROWTH,
    VANISHING,
    NOT_UPDATED,
    SPIKE,
    NO_GRADIENT,
    IDENTICAL_INIT,
    UNCHECKED_WEIGHTS,
    MEMORY_GROWTH,
    SLOW_RANK,
    SLOW_LOADER,
)
