"""`wrong_objective`: a loss that is given values of the wrong kind, shape or range."""

from collections.abc import Iterator

from distprobe.analysis.diagnose.context import Limits, Row, Rule, RuleContext
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.setup.facts import (
    LOSS,
    NOT_LEARNING,
    about,
    facts,
    lasting,
    needs_setup,
    passes,
)
from distprobe.analysis.diagnose.setup.idle_terms import idle_terms

# The severity, the message, the evidence and the remedy.
Verdict = tuple[str, str, str, str]
_NAMES = {
    "LogSoftmax": "cross_entropy or log_softmax",
    "BinaryCrossEntropyWithLogits": "binary_cross_entropy_with_logits",
    "BinaryCrossEntropy": "binary_cross_entropy",
    "NllLoss": "nll_loss",
    "KlDiv": "kl_div",
    "MseLoss": "mse_loss",
    "SmoothL1Loss": "smooth_l1_loss",
    "HuberLoss": "huber_loss",
    "Sub": "a difference in the loss",
    "Mul": "a product in the loss",
}
_TAKES_LOGITS = {
    "LogSoftmax": "softmax",
    "Softmax": "softmax",
    "Logsumexp": "softmax",
    "BinaryCrossEntropyWithLogits": "sigmoid",
    "Sigmoid": "sigmoid",
}
# The range of each last activation, and the facts that count targets outside it.
_RANGES = {
    "Sigmoid": ("0 to 1", ("below_0", "above_1")),
    "Softmax": ("0 to 1", ("below_0", "above_1")),
    "Tanh": ("-1 to 1", ("below_minus_1", "above_1")),
    "Relu": ("0 upwards", ("below_0",)),
}


def _name(term: Row) -> str:
    return _NAMES.get(term["loss"], str(term["loss"]).lower())


def _squashed_twice(term: Row, limits: Limits) -> Verdict | None:
    own, given = _TAKES_LOGITS.get(term["loss"]), term.get("given", "").lower()
    seen = f"{_name(term)} expects raw logits, and is given the output of a {given}"
    remedy = f"the model ends in a {given}; return the logits"
    if own == given:
        message = f"{own} is applied twice: to the model's output, and again in the loss"
        # Probabilities times a temperature may be meant as scores.
        return "warning" if term["scaled"] else "error", message, seen, remedy
    squashed = given in ("softmax", "sigmoid", "relu") and not term.get("scaled")
    if squashed and term["loss"] in ("LogSoftmax", "BinaryCrossEntropyWithLogits"):
        return "warning", f"the logits pass through a {given} before the loss's {own}", seen, remedy
    return None


def _wrong_shape(term: Row, limits: Limits) -> Verdict | None:
    if "broadcast" in term:
        one, other = term["broadcast"]
        return (
            "error" if term["loss"] not in ("Sub", "Mul") else "warning",
            f"{_name(term)} broadcasts its arguments to {term['shape']}, so each prediction meets "
            "every sample's target",
            f"they have values along {one} and along {other}",
            "one argument has a last dimension of 1 that the other lacks; squeeze it",
        )
    if term.get("classes") == 1 and term["loss"] in ("LogSoftmax", "Softmax"):
        return (
            "error" if term["loss"] == "LogSoftmax" else "warning",
            "the loss takes a softmax over a dimension of size 1, which is constant",
            f"its input has the shape {term['shape']}",
            "cross_entropy on a single logit, where binary_cross_entropy_with_logits is meant",
        )
    return None


def _not_log_probabilities(term: Row, limits: Limits) -> Verdict | None:
    given, name = term.get("given"), _name(term)
    if term["loss"] == "KlDiv" and None not in (term["total_error"], term["lowest"]):
        if term["total_error"] < 0.05 and term["lowest"] >= 0 and given in ("Softmax", "Addmm"):
            what = "probabilities" if given == "Softmax" else "raw logits"
            message = f"kl_div is given {what}, where it expects log-probabilities"
            seen = "its target is a distribution, and its input comes from no log_softmax"
            return "warning", message, seen, "apply log_softmax to its first argument"
    if term["loss"] != "NllLoss" or not term["reduced"] or (term.get("log_total") or 0) < 0.1:
        return None
    seen = f"its input lies between {term['lowest']:.3g} and {term['highest']:.3g}"
    if given == "LogSoftmax":
        message = "log_softmax is taken over another dimension than that of the classes"
        return "error", message, "the classes' probabilities do not add up to 1", "check its dim"
    if given == "Log" and term["highest"] <= 0 and term["log_total"] > 0.5:
        message = "the probabilities that nll_loss is given do not add up to 1 over the classes"
        return "warning", message, seen, "the softmax is over another dimension"
    if term["highest"] > 0.1:
        what = "probabilities" if term["total_error"] < 0.05 else "raw logits"
        message = f"{name} is given {what}, where it expects log-probabilities"
        return "error", message, seen, "use cross_entropy on the logits, or apply log_softmax"
    return None


def _out_of_range(term: Row, limits: Limits) -> Verdict | None:
    if None in (term.get("target_min"), term.get("target_max")):
        return None
    seen = f"the targets lie between {term['target_min']:.3g} and {term['target_max']:.3g}"
    if (
        term["loss"].startswith("Binary")
        and not -0.01 < term["target_min"] <= term["target_max"] < 1.25
    ):
        # With no reduction, the job may mask those elements afterwards.
        if term["reduced"]:
            message = f"{_name(term)} is given targets outside 0 to 1"
            return "error", message, seen, "labels of -1 and 1, masks of 255, or an ignore value"
    span, keys = _RANGES.get(term["given"], ("", ()))
    outside = sum(term[key] for key in keys)
    if outside > limits["outside"] and term["reduced"] and not term["scaled"]:
        message = (
            f"the model ends in a {term['given'].lower()}, which gives {span}, but {outside:.0%} "
            "of the targets lie outside that"
        )
        return "warning", message, seen, "the targets are normalised to another range"
    return None


def _find(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    terms = facts(context, "term")
    for check in (_squashed_twice, _wrong_shape, _not_log_probabilities, _out_of_range):
        if found := [(term, verdict) for term in terms if (verdict := check(term, limits))]:
            severity, message, seen, remedy = found[0][1]
            yield about(
                [term for term, _ in found], LOSS, severity, message, seen, causes=(remedy,)
            )
            return
    yield from idle_terms(context)
    batches = [each for update in facts(context, "update") for each in passes(update)]
    for rows in lasting(batches, lambda p: (p.get("factor") or 0) < 0 and p["is_mean"], 3):
        yield about(
            rows,
            LOSS,
            "warning",
            "the cross-entropy enters the loss with a minus sign, so training makes it worse",
            causes=("cross_entropy and nll_loss are negative log-likelihoods already",),
        )


WRONG_OBJECTIVE = Rule(
    "wrong_objective",
    _find,
    needs=needs_setup,
    causes=(),
    explains=(*NOT_LEARNING, "non_finite"),
    limits={"outside": 0.1},
)
