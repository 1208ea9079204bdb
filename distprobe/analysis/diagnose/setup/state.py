"""`uninitialised`, `not_loaded` and their like: a model that does not start as it was meant to."""

import re
from collections.abc import Iterator

from distprobe.analysis.diagnose.context import Limits, Row, Rule, RuleContext, finding
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.setup.facts import (
    NOT_LEARNING,
    about,
    facts,
    first_passes,
    lasting,
    needs_setup,
)
from distprobe.analysis.diagnose.wording import likewise, over_tensors
from distprobe.format.wording import count, some

# Buffers that are never all zero, and those that start so and are filled as the job runs.
_TABLES = re.compile(
    r"freq|^_?(cos|sin)|slopes|^pe$|pos.*(enc|emb|ids|table)|causal|tril|_var$|std$"
)
_STATES = re.compile(
    r"mean|count|num_|step|cache|queue|bias|ema|hist|ptr|center|sum|type_ids|amax|state|loss|usage|expert"
)
_FREQUENCIES = re.compile(r"inv_freq$|(rotary|rope).*\.(freqs?|theta)$")
# The whole numbers that a dtype holds without a gap.
_EXACT = {"bfloat16": 256, "float16": 2048}


def _wrong_with(buffer: Row) -> tuple[str, str] | None:
    """The severity, and what the buffer holds."""
    attribute = buffer["name"].rpartition(".")[2]
    emptied, is_table = buffer["emptied"], _TABLES.search(attribute)
    if buffer["is_float"] and (buffer["between"] or (emptied and is_table)):
        if buffer["abs_max"] > 1e20 and "mask" not in attribute:
            return "error", f"values up to {buffer['abs_max']:.2g}"
        if buffer["nan"] and emptied:
            return "error", count(buffer["nan"], "NaN")
    if (
        buffer["nonzero"]
        and buffer["subnormal"] > buffer["nonzero"] / 4
        and buffer["abs_max"] < 1e-30
    ):
        return "error", f"values no larger than {buffer['abs_max']:.2g}"
    if not buffer["nonzero"] and buffer["numel"] > 1:
        if is_table and (emptied or not _STATES.search(attribute)):
            return "error" if emptied else "warning", "only zeros"
        if emptied and not buffer["saved"] and not _STATES.search(attribute):
            return "warning", "only zeros"
    if buffer["unwritten"] and not buffer["saved"] and (buffer["nonzero"] or is_table):
        return "warning", "whatever its memory held"
    return None


def _is_garbage(weight: Row) -> bool:
    """A weight that nothing loaded has the values of an initialiser, and none gives these."""
    return bool(
        weight["nan"] or weight["abs_max"] > 1e6 or weight["minute"] > weight["nonzero"] / 4
    )


def _uninitialised(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    found = [(fact, wrong) for fact in facts(context, "buffer") if (wrong := _wrong_with(fact))]
    if found:
        first, (severity, holds) = min(found, key=lambda each: each[1][0])
        rows = [first, *(fact for fact, _ in found)]
        yield about(
            rows,
            {"kind": "buffer"},
            severity,
            f"the buffer {first['name']} was never initialised: it holds {holds}",
            "to_empty gave it new memory" if first["emptied"] else "",
            "" if first["saved"] else "it is not persistent, so no state dict restores it",
            likewise(rows),
        )
    if rows := [
        fact for fact in facts(context, "moments") if fact["steps"] and fact["highest"] == 0
    ]:
        yield about(
            rows,
            {"kind": "optimizer_state"},
            "warning",
            f"the optimizer has counted {count(rows[0]['steps'], 'step')} but has no moments, "
            "so its bias correction makes the first updates the wrong size",
            f"exp_avg_sq of {rows[0]['name']} holds only zeros before the first update",
            causes=("a dummy step made its state, or a resume restored only the step count",),
        )
    if rows := list(filter(_is_garbage, facts(context, "left_out"))):
        first = rows[0]
        yield about(
            rows,
            {"kind": "param"},
            "error",
            f"{first['name']} was never initialised: the checkpoint lacks it, and it holds "
            "whatever was in memory",
            f"of its {count(first['nonzero'], 'non-zero value')}, {first['minute']:,} are under "
            f"1e-20 and {first['nan']:,} are NaN, and its abs_max is {first['abs_max']:.2g}",
            likewise(rows),
            causes=("torch.empty or to_empty made it, and the model's initialiser passes it over",),
            query=over_tensors(first | {"kind": "param"}, "abs_max, n_zero, numel"),
        )
        return
    starts = [record.first_step for each in context.coverage[:1] for record in each.records]
    weights = context.rows("setup/first_weights", first_step=next(iter(starts), 0))
    emptied = facts(context, "emptied")
    missing = {name for fact in emptied for name in fact["missing"]}

    def was_forgotten(row: Row) -> bool:
        """A few layers may start at zero, as an adapter or the last of a residual branch does."""
        inside = any(row["name"].startswith(fact["part"]) for fact in emptied)
        never_zero = row["module_type"] in ("LayerNorm", "RMSNorm", "LlamaRMSNorm", "Embedding")
        adapter = re.search("lora|adapter|zero", row["name"], re.IGNORECASE)
        return inside and not adapter and (never_zero or row["name"] in missing)

    if weights := [w for w in weights if w["odd"] or w["zero_share"] > 0.75 or was_forgotten(w)]:
        first = weights[0]
        holds = f"abs_max {first['abs_max']:.2g}" if first["odd"] else "only zeros"
        if first["odd"] or len(weights) > 1 or emptied:
            yield finding(
                first,
                "error" if first["odd"] else "warning",
                f"{first['name']} was never initialised: it starts with {holds}",
                likewise(weights),
                causes=("torch.empty or to_empty made it, and no initialisation or load wrote it",),
                query=over_tensors(first, "abs_max, n_zero, numel"),
            )


def _not_loaded(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    def is_wrong(load: Row) -> bool:
        # A new head is missing too, and a load of adapters alone leaves no key over.
        misnamed = (
            load["missing"] >= load["parameters"] / 4 and load["unexpected"] >= load["missing"] / 2
        )
        return bool(
            load["renamed"]
            or (misnamed and load["missing"] > 2)
            or load["missing"] == load["parameters"]
        )

    if rows := list(filter(is_wrong, facts(context, "load"))):
        first = rows[0]
        yield about(
            rows,
            {"kind": "param"},
            "error" if first["renamed"] or first["missing"] == first["parameters"] else "warning",
            f"{first['missing']:,} of {count(first['parameters'], 'parameter')} were not loaded "
            "from the checkpoint, since its keys have other names",
            f"the model asks for {first['key']}"
            + (f", and the checkpoint has {first['given']}" if first["given"] else ""),
            f"{count(first['unexpected'], 'key')} of the checkpoint fitted nothing",
            query=over_tensors(first | {"kind": "param"}, "mean, std"),
        )
    for fact in facts(context, "overwritten"):
        moved = [name for n, name in enumerate(fact["names"]) if (fact[f"{n}.moved"] or 0) > 0.5]
        # The last few layers may be initialised again on purpose.
        if len(moved) > max(1, 0.75 * len(fact["names"])):
            yield about(
                [fact | {"name": moved[0]}],
                {"kind": "param"},
                "warning",
                "the loaded weights were overwritten before training, as by an initialisation",
                f"{len(moved)} of {len(fact['names'])} sampled matrices have other values now",
                causes=("the initialiser runs after the checkpoint is loaded",),
                query=over_tensors(fact | {"kind": "param"}, "mean, std"),
            )
            return


def _untied(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    if rows := facts(context, "tie"):
        first = rows[0]
        was_tied = first["since"] in ("to_empty", "load_state_dict")
        yield about(
            rows,
            {"kind": "param"},
            "warning",
            f"{first['name']} is no longer tied to {some([first['other']])}, so they train apart",
            f"they were one parameter before {first['since']}"
            if was_tied
            else f"the configuration of {first['since']} has tie_word_embeddings=True",
            query=over_tensors(first | {"kind": "param"}, "fingerprint"),
        )


def _frozen_head(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    def is_new(head: Row) -> bool:
        # nn.Linear draws its weights evenly from between -1 and 1 over the root of its inputs.
        largest, spread = ((head[key] or 0) * head["fan_in"] ** 0.5 for key in ("abs_max", "std"))
        as_drawn = 0.9 < largest < 1.01 and abs(spread * 3**0.5 - 1) < 0.15
        # Matrices that train under a random layer can learn to fit it.
        return bool(
            head["left_out"] or (as_drawn and (head["loaded"] or not head["matrices_train"]))
        )

    rows = list(filter(is_new, facts(context, "head")))
    if rows and any(lasting(first_passes(context), lambda each: each.get("last_layer_frozen"), 3)):
        first = rows[0]
        yield about(
            rows,
            {"kind": "param"},
            "warning",
            f"the model's last layer is frozen at its random initialisation: {first['name']} has "
            "never been trained, and needs no gradient",
            "the checkpoint lacks it"
            if first["left_out"]
            else "its values are those that nn.Linear starts with",
            query=over_tensors(first | {"kind": "param"}, "abs_max, std"),
        )


def _rounded_positions(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    length = max((fact["width"] for fact in facts(context, "alignment")), default=0)
    rows = [
        fact
        for fact in facts(context, "buffer")
        if _FREQUENCIES.search(fact["name"]) and length > _EXACT.get(fact.get("dtype", ""), length)
    ]
    if rows:
        name, dtype = rows[0]["name"], rows[0]["dtype"]
        yield about(
            rows,
            {"kind": "buffer"},
            "warning",
            f"the rotary frequencies {name} are cast to {dtype}, so rounding changes the angles of "
            "the later positions",
            f"the sequences have {length:,} positions, and {dtype} counts exactly to "
            f"{_EXACT[dtype]:,}",
        )


UNINITIALISED = Rule(
    "uninitialised",
    _uninitialised,
    needs=needs_setup,
    causes=("the model was built on the meta device, and nothing computes its buffers again",),
    explains=(*NOT_LEARNING, "non_finite", "replica_drift", "identical_init"),
)
NOT_LOADED = Rule(
    "not_loaded",
    _not_loaded,
    needs=needs_setup,
    causes=("strict=False hides a prefix such as module. or _orig_mod., or a renamed layer",),
    explains=(*NOT_LEARNING, "bad_resume"),
)
UNTIED = Rule(
    "untied",
    _untied,
    needs=needs_setup,
    causes=("to_empty, assign=True or a resize replaced one of them; tie them again after it",),
    explains=("identical_init",),
)
FROZEN_HEAD = Rule(
    "frozen_head",
    _frozen_head,
    needs=needs_setup,
    causes=("the model was frozen after its new head was added, or modules_to_save leaves it out",),
    explains=NOT_LEARNING,
)
ROUNDED_POSITIONS = Rule(
    "rounded_positions",
    _rounded_positions,
    needs=needs_setup,
    causes=("to(dtype), half() and bfloat16() cast buffers too; keep this one in float32",),
)
