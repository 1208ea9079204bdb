"""Rules for an output that depends on what it should not see, or ignores what it should."""

from collections.abc import Iterator

from distprobe.analysis.diagnose.context import SYMPTOMS, Limits, Row, Rule, RuleContext, finding
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.flow.results import QUERY, results
from distprobe.format.wording import count


def _leaks(context: RuleContext, check: str) -> list[Row]:
    rows = [row for row in results(context) if row.get("leaks")]
    # If samples see each other, every other check moves for that reason alone.
    mixed = {(row["step"], row["rank"]) for row in rows if row["slot"] == "samples"}
    return [
        row
        for row in rows
        if row["slot"] == check and not row["on_purpose"]
        if check == "samples" or (row["step"], row["rank"]) not in mixed
    ]


def _module(row: Row) -> str:
    return f"{row['name']} ({row['module_type']})"


def _found(
    row: Row, severity: str, message: str, *evidence: str, causes: tuple[str, ...] = ()
) -> Finding:
    # The model's code is the same on every rank, so none is named.
    return finding(row, severity, message, *evidence, query=QUERY, causes=causes)


def _moves(row: Row, changed: str, watched: str) -> str:
    return (
        f"in a rerun of the batch with {changed} changed, {watched} moved by up to "
        f"{row['change']:.2g} times their size"
    )


def _begins(row: Row) -> str:
    if row["shown_by"] == row["name"]:
        return f"nothing moves before the output of {row['name']}"
    return f"it begins in the forward of {row['name']}, before it calls {row['shown_by']}"


def _future(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    for row in _leaks(context, "future")[:1]:
        yield _found(
            row,
            "error",
            f"the model sees the future that it is trained to predict: {_module(row)} is not "
            "causal, and lets later positions into earlier ones",
            f"the loss's targets are the next elements of {row['input']}",
            _moves(row, "only later positions", "the predictions before them"),
            _begins(row),
        )


def _samples(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    for row in _leaks(context, "samples")[:1]:
        swapped = row["batch_first"] is False
        cause = "mixes the samples of a batch"
        if swapped:
            cause = "has batch_first=False, and takes the batch's samples for a sequence"
        yield _found(
            row,
            "error" if row["causal"] or (swapped and len(row["shape"]) > 2) else "warning",
            f"a sample's output depends on the other samples in its batch: {_module(row)} {cause}",
            _moves(row, f"one sample of {row['input']} {row['shape']}", "the others' predictions"),
            _begins(row),
        )


def _documents(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    for row in _leaks(context, "documents")[:1]:
        yield _found(
            row,
            "error",
            f"packed documents see each other: {_module(row)} attends across the boundaries that "
            f"{row['told']} marks",
            _moves(row, "each row's first document", "the predictions in the later ones"),
            _begins(row),
        )


def _mask(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    for row in [row for row in _leaks(context, "mask") if not row["convolution"]][:1]:
        yield _found(
            row,
            "warning",
            f"{_module(row)} ignores the mask {row['told']}, and lets in positions that it hides",
            _moves(row, "one position", "the predictions that are masked from it"),
            _begins(row),
        )
    for row in [row for row in results(context) if row["slot"] == "context"][:1]:
        yield _found(
            row,
            "warning",
            f"the attention in {_module(row)} sees no earlier token: its mask hides them all",
            f"in a rerun of the batch with the earlier tokens of {row['input']} changed, the last "
            "predictions stayed the same in every bit",
            causes=(
                "a mask whose meaning is inverted, since True means allowed to one function and "
                "hidden to another",
                "attention over the heads or the batch, in place of the positions",
            ),
        )


def _padding(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    # A convolution always reaches a little way into the padding, and a model that is given no mask
    # may mean its padding's embedding to be zero.
    rows = [row for row in _leaks(context, "padding") if not row["convolution"]]
    for row in [row for row in rows if row["told"] or row["attention"]][:1]:
        cause = "attends to it, and the model is given no padding mask"
        if row["told"]:
            cause = f"lets it in, so the mask from {row['told']} is ignored or inverted there"
        yield _found(
            row,
            "error" if row["told"] and row["attention"] else "warning",
            f"the output depends on the padding: {_module(row)} {cause}",
            f"{row['n_padded']:,} of the {row['n_positions']:,} positions of {row['input']} are "
            "padding",
            _moves(row, "only the padding", "the predictions"),
            _begins(row),
        )
        return
    for row in [row for row in results(context) if row["slot"] == "pooling" and row["change"]][:1]:
        yield _found(
            row,
            "warning",
            f"the loss depends on the padding: it pools or reads outputs of {_module(row)} at "
            f"positions that {row['told']} marks as padding",
            f"{row['n_used']:,} of the {row['n_padded']:,} padded positions get a gradient",
        )


def _positions(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    rows = [row for row in results(context) if row["slot"] == "positions" and "change" in row]
    blind = [row for row in rows if row["change"] < limits["ratio"] * row["other_tokens"]]
    for row in blind[:1] if len(blind) == len(rows) else ():
        if row["attention"] and (row["causal"] or row["encoding"]):
            cause = "the model has no positional encoding"
            if row["encoding"]:
                cause = f"the positional encoding {row['encoding']} has no effect on it"
            yield _found(
                row,
                "warning",
                f"{_module(row)} ignores the positions of its tokens: {cause}",
                f"reversing the earlier tokens moved its last output by {row['change']:.2g} times "
                f"its size, and replacing them by {row['other_tokens']:.2g}",
            )


def _inputs(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    rows = [row for row in results(context) if row["slot"].startswith("inputs.")]
    used = {(row["name"], row["input"]) for row in rows if row["change"] > 0}
    ignored = {(r["name"], r["input"]): r for r in reversed(rows)}
    for key, row in reversed(ignored.items()):
        if key not in used:
            yield _found(
                row,
                "warning",
                f"{_module(row)} ignores its input {row['input']}: no output depends on it",
                f"in a rerun of the batch with other values of {row['input']}, every output stayed "
                "the same in every bit",
            )


def _evaluation(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    for row in [row for row in results(context) if row["slot"] == "evaluation"][:1]:
        yield _found(
            row,
            "warning",
            f"{_module(row)} applies dropout in eval mode too, so evaluations are random and worse "
            "than the model is",
            f"a rerun with every module in eval mode drew {count(row['dropouts'], 'mask')}",
        )


_NEEDS = ("preflight",)
_EXPLAINS = (*SYMPTOMS, "padding_leak", "document_leak", "wrong_mask")
FUTURE_LEAK = Rule(
    "future_leak",
    _future,
    _NEEDS,
    causes=(
        "a causal mask that is missing, transposed, off by one, or dropped when a padding mask is "
        "given",
        "a convolution that is padded on both sides, a bidirectional layer, or a mean or norm over "
        "the positions",
    ),
    explains=_EXPLAINS,
)
SAMPLE_LEAK = Rule(
    "sample_leak",
    _samples,
    _NEEDS,
    causes=(
        "attention or a recurrent layer that is given its batch and sequence dimensions swapped",
        "view or reshape where transpose was meant, or a softmax, mean or norm over dimension 0",
    ),
    explains=(*_EXPLAINS, "ignored_positions"),
)
DOCUMENT_LEAK = Rule(
    "document_leak",
    _documents,
    _NEEDS,
    causes=(
        "this attention implementation builds no block-diagonal mask from the boundaries",
        "an all-ones attention_mask or a key cache is passed too, and takes their place",
    ),
    explains=("wrong_mask",),
)
WRONG_MASK = Rule(
    "wrong_mask",
    _mask,
    _NEEDS,
    causes=("the mask is not passed on, is replaced by a causal one, or is added as 0 and 1",),
    explains=("no_gradient", "not_updated", "vanishing"),
)
PADDING_LEAK = Rule(
    "padding_leak",
    _padding,
    _NEEDS,
    causes=(
        "the mask is not passed on, has the opposite meaning here, or is added as 0 and 1",
        "pooling over all positions, or reading the last one of a right-padded batch",
    ),
)
IGNORED_POSITIONS = Rule(
    "ignored_positions",
    _positions,
    _NEEDS,
    causes=(
        "an encoding that is indexed by the batch, never added, or made from constant position ids",
        "rotary frequencies that are zero, or a rotation whose result is dropped",
    ),
    limits={"ratio": 1e-5},
)
IGNORED_INPUT = Rule(
    "ignored_input",
    _inputs,
    _NEEDS,
    causes=(
        "forward does not pass it on, or overwrites what it made from it",
        "it is multiplied by zero, masked out, or normalised over a dimension of size 1",
    ),
    explains=("no_gradient", "not_updated", "vanishing"),
)
DROPOUT_IN_EVAL = Rule(
    "dropout_in_eval",
    _evaluation,
    _NEEDS,
    causes=(
        "F.dropout is not given training=self.training",
        "scaled_dot_product_attention is given its dropout_p whatever the mode",
    ),
)
