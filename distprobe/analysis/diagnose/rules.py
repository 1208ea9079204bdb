"""The table of rules. Within a step, and among warnings, an earlier line is nearer the root."""

from distprobe.analysis.diagnose.case import Rule
from distprobe.analysis.diagnose.checkpoints import CHECKPOINT_MISMATCH
from distprobe.analysis.diagnose.data import DUPLICATE_DATA, REPLAYED_DATA
from distprobe.analysis.diagnose.initialisation import IDENTICAL_INIT
from distprobe.analysis.diagnose.learning import NO_GRADIENT, NOT_UPDATED
from distprobe.analysis.diagnose.missing import MISSING_RANK
from distprobe.analysis.diagnose.non_finite import NON_FINITE
from distprobe.analysis.diagnose.outliers import OUTLIER_RANK
from distprobe.analysis.diagnose.precision import OVERFLOW_RISK, UNDERFLOW
from distprobe.analysis.diagnose.reduction import BAD_REDUCTION, STALE_GRADS
from distprobe.analysis.diagnose.replicas import REPLICA_DRIFT, UNSYNCED_GRADS
from distprobe.analysis.diagnose.resume import BAD_RESUME
from distprobe.analysis.diagnose.trends import GROWTH, SPIKE
from distprobe.analysis.diagnose.vanishing import VANISHING
from distprobe.analysis.diagnose.wrong_result import WRONG_RESULT

RULES: tuple[Rule, ...] = (
    WRONG_RESULT,
    NON_FINITE,
    REPLICA_DRIFT,
    UNSYNCED_GRADS,
    CHECKPOINT_MISMATCH,
    BAD_RESUME,
    DUPLICATE_DATA,
    STALE_GRADS,
    BAD_REDUCTION,
    MISSING_RANK,
    REPLAYED_DATA,
    OVERFLOW_RISK,
    UNDERFLOW,
    OUTLIER_RANK,
    GROWTH,
    VANISHING,
    NOT_UPDATED,
    SPIKE,
    NO_GRADIENT,
    IDENTICAL_INIT,
)
