"""`wrong_mode`: training with dropout and batch norms off, or evaluating with them on."""

from collections.abc import Iterator

from distprobe.analysis.diagnose.context import SYMPTOMS, Limits, Row, Rule, RuleContext
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.setup.facts import (
    about,
    facts,
    grouped,
    needs_setup,
    passes,
    watched,
)
from distprobe.format.wording import count


def _layers(fact: Row) -> str:
    kinds = ((fact["dropouts"], "dropout layer"), (fact["norms"], "batch norm"))
    listed = " and ".join(count(n, noun) for n, noun in kinds if n)
    rate = f" with p={fact['rate']:g}" if fact["rate"] else ""
    return f"{listed}; the first is {fact['name']}, a {fact['type']}{rate}"


def _effect(fact: Row, dropout: str, norms: str) -> str:
    return " and ".join(
        text for n, text in ((fact["dropouts"], dropout), (fact["norms"], norms)) if n
    )


def _trains_asleep(context: RuleContext) -> Iterator[Finding]:
    rows = []
    for own in grouped(facts(context, "mode"), "rank").values():
        # An attack or a saliency map takes gradients in eval mode, and switches back in that step.
        rows += [
            fact
            for n, fact in enumerate(own)
            if "name" in fact
            and not any(
                "name" not in later
                and later["model"] == fact["model"]
                and later["step"] <= fact["step"] + 1
                for later in own[n + 1 :]
            )
            and not (n and own[n - 1]["step"] == fact["step"] and "name" not in own[n - 1])
        ]
    if rows := sorted(rows, key=lambda fact: fact["step"]):
        first = rows[0]
        part = "the model" if first["part"] == "model" else first["part"]
        effect = _effect(first, "its dropout is off", "its batch norms do not follow the data")
        yield about(
            rows,
            {"kind": "activation"},
            "warning",
            f"{part} trains in eval mode{' from here on' if first['changed'] else ''}, so {effect}",
            f"this affects {_layers(first)}",
            causes=("an evaluation calls eval(), and nothing calls train() after it",)
            if first["changed"]
            else ("from_pretrained returns a model in eval mode, and nothing calls train()",),
        )


def _evaluates_awake(context: RuleContext) -> Iterator[Finding]:
    def is_evaluation(fact: Row) -> bool:
        # A generator, a momentum encoder or a source of pseudo-labels runs so on every step.
        routine = fact["steps"] >= 0.75 * fact["all_steps"]
        if fact["dropouts"]:
            return bool(fact["passes"] > 1 and (routine or fact["step"]))
        return bool(not routine and fact["step"] and fact["passes"] >= 2 * fact["steps"])

    if rows := list(filter(is_evaluation, facts(context, "evaluation"))):
        first = rows[0]
        model = "the model" if first["model"] == "model" else first["model"]
        effect = _effect(first, "its dropout is on", "its batch norms learn from that data")
        yield about(
            rows,
            {"kind": "activation"},
            "warning",
            f"{model} is evaluated in training mode, so {effect}",
            f"it ran {count(first['passes'], 'time')} under no_grad with training=True",
            f"this affects {_layers(first)}",
            causes=("nothing calls eval() before the validation, or on a teacher or reference",),
        )


def _find(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    yield from _trains_asleep(context)
    yield from _evaluates_awake(context)
    if rows := watched(context, (f for f in facts(context, "spectral") if (f["fit"] or 1) < 0.5)):
        yield about(
            rows,
            {"kind": "activation"},
            "warning",
            f"the spectral norm of {rows[0]['name']} runs in eval mode with vectors that do not "
            "fit its weight, so it scales the weight far too much",
            f"u and W v have a cosine of {rows[0]['fit']:.2g}, and a power iteration makes that 1",
            causes=("it has never run in training mode, or weight_u and weight_v were not loaded",),
        )
    if rows := facts(context, "thawed"):
        yield about(
            rows,
            {"kind": "activation"},
            "warning",
            f"the frozen batch norm {rows[0]['name']} is back in training mode, so its "
            "statistics move again",
            "it trained in eval mode until this step, and its weights still need no gradient",
            causes=("train() after an evaluation reaches every module; freeze the norms again",),
        )
    updates = [update for update in facts(context, "update") if "random_state" in update]
    for own in list(grouped(updates, "rank").values())[:1]:
        # A state that no one has seeded anew stands still too, if that dropout is never called.
        if len(own) >= 5 and len({u["random_state"] for u in own}) == 1 and own[0]["drew"]:
            yield about(
                updates,
                {"kind": "activation", "name": own[0]["dropout"], "step": own[1]["step"]},
                "warning",
                "dropout drops the same units on every step, since the random generator is reset",
                f"its state is the same after each of the first {len(own)} steps",
                causes=("manual_seed or set_rng_state is called inside the training loop",),
            )
    # A student that also has a cross-entropy of its own keeps its dropout on purpose.
    if updates and not any(each.get("is_mean") for each in passes(updates[0])):
        for row in context.rows("setup/frozen_copy"):
            yield about(
                updates,
                {"kind": "activation", "name": updates[0]["dropout"]},
                "warning",
                "dropout is on in a model that trains against a frozen copy of itself, so their "
                "difference starts as noise",
                f"{row['copy']} and other frozen weights start out equal to the trained ones",
                causes=("a policy's dropout must be off for its ratio or KL to the reference",),
            )
    settings = facts(context, "setting")
    for setting, least, most, effect, cause in (
        ("dropout", 0.85, 2, "drops nearly all its input", "p is the share to drop, not to keep"),
        (
            "momentum",
            0.9,
            1,
            "keeps little but the last batch's statistics",
            "torch's momentum is 1 minus TensorFlow's",
        ),
    ):
        if rows := [f for f in settings if f["setting"] == setting and least <= f["value"] < most]:
            message = f"{rows[0]['name']} has a {setting} of {rows[0]['value']:g}, and so {effect}"
            yield about(rows, {"kind": "activation"}, "warning", message, causes=(cause,))


WRONG_MODE = Rule("wrong_mode", _find, needs=needs_setup, causes=(), explains=SYMPTOMS)
