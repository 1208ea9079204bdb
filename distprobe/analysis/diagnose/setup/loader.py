"""`bad_loader`: a DataLoader that repeats samples or loses them."""

from collections.abc import Iterator

from distprobe.analysis.diagnose.context import Limits, Row, Rule, RuleContext
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.setup.facts import (
    about,
    facts,
    grouped,
    lasting,
    model_input,
    needs_setup,
    passes,
)
from distprobe.format.wording import count

# The step, the severity, the message, the evidence and the likely cause.
Verdict = tuple[int, str, str, str, str]
_STEPS = 3
_FORKED = "each worker has a copy of one random generator; seed it in worker_init_fn"


def _batches(loader: Row) -> Iterator[tuple[str, list[tuple[int, str]]]]:
    """Each field of the first batches, as their places in the epoch and their fingerprints."""
    for slot, text in loader["fields"].items():
        pairs = (each.split(":") for each in text.split())
        yield slot, [(int(position), content) for position, content in pairs]


def _workers_agree(loader: Row) -> Verdict | None:
    workers = loader["workers"]
    for slot, batches in _batches(loader) if workers > 1 else ():
        # The workers take turns, so these pairs come from two of them in one round.
        pairs = [
            (batches[n - 1][1], own) for n, (at, own) in enumerate(batches) if n and at % workers
        ]
        if len(set(pairs)) >= _STEPS and all(one == other for one, other in pairs):
            unsplit = "the IterableDataset does not split its samples by get_worker_info()"
            return (
                loader["second"],
                "error",
                f"the DataLoader's {workers} workers all give the same batches, so each is "
                f"trained on {workers} times",
                f"{f'field {slot}' if slot else 'the batch'} equals that of the worker before in "
                f"all {len(pairs)} pairs seen",
                unsplit if loader["iterable"] else _FORKED,
            )
    if loader["forked_generator"]:
        message = f"the DataLoader's {workers} workers draw the same random numbers"
        seen = f"{loader['forked_generator']}, and there is no worker_init_fn"
        return loader["step"], "warning", message, seen, _FORKED
    return None


def _restarts(loader: Row) -> Verdict | None:
    if loader["finished"] or loader["epochs"] < 5 or loader["batches"] > 2 * loader["epochs"]:
        return None
    fields = [{content for at, content in batches if not at} for _, batches in _batches(loader)]
    if not fields or any(len(firsts) > 1 for firsts in fields):
        return None
    return (
        loader["starts"][:2][-1],
        "warning",
        "the DataLoader is started again for each batch, so only its first batch is trained on",
        f"{count(loader['epochs'], 'iterator')} gave the same first batch, and none ran to its end",
        "next(iter(loader)) inside the loop; make the iterator once",
    )


def _badly_split(loader: Row) -> Verdict | None:
    if (split := loader.get("split")) is None:
        return None
    if split["num_replicas"] > 1 and loader.get("processes", 1) > 1:
        return (
            loader["step"],
            "error",
            f"the data is split over the ranks twice, so 1 sample in {loader['processes']} is seen",
            "Accelerate shards a loader that has a DistributedSampler already",
            "leave the DistributedSampler out of a loader that is given to prepare()",
        )
    epochs = loader["sampler_epochs"]
    if (
        split["shuffle"]
        and len(loader["starts"]) > 1
        and loader["finished"]
        and len(set(epochs)) == 1
    ):
        return (
            loader["starts"][1],
            "warning",
            "every epoch has the same order, since DistributedSampler.set_epoch is never called",
            f"the sampler's epoch is {epochs[0]} in each of {count(len(epochs), 'epoch')}",
            "call sampler.set_epoch(epoch) before each epoch",
        )
    return None


def _short_batches(loader: Row) -> Verdict | None:
    """A collator that packs or splits its samples leaves no field with one value for each row."""
    size, shapes = loader.get("batch_size"), loader.get("shapes")
    if not size or not shapes or loader["alike"] < _STEPS or not all(shapes):
        return None
    rows = shapes[0][0]
    nested = any(len(shape) > 2 and shape[1] == size for shape in shapes)
    if rows >= size or nested or [rows] not in shapes or any(s[0] != rows for s in shapes):
        return None
    return (
        loader["step"],
        "warning",
        f"the DataLoader's batches hold {count(rows, 'sample')} each, though its batch_size is "
        f"{size}, so the others are lost",
        f"their tensors have the shapes {', '.join(map(str, shapes))}",
        "the collator or processor takes the batch for one sample, or zips it with a shorter list",
    )


def _ranks_overlap(loaders: list[Row]) -> tuple[list[Row], Verdict] | None:
    own = [each[0] for each in grouped(loaders, "rank").values()]
    shuffled = [each for each in own if each.get("split", {}).get("shuffle")]
    seeds = {each["split"]["seed"] + each["sampler_epochs"][0] for each in shuffled}
    if len(seeds) < 2 or len({each["split"]["rank"] for each in shuffled}) < 2:
        return None
    return shuffled, (
        shuffled[0]["step"],
        "error",
        "the ranks shuffle with different seeds before they split the data, so each epoch "
        "repeats some samples and loses others",
        f"their DistributedSamplers have {count(len(seeds), 'seed')}",
        "the sampler's seed depends on the rank; it must be the same on all",
    )


def _samples_lost(context: RuleContext) -> Iterator[tuple[list[Row], Verdict]]:
    # Prefetching and a resume's skipping make the first step take more.
    updates = [u for u in facts(context, "update") if u.get("rows_seen") and u["optimizers"] == 1]
    steps = list(grouped(updates, "step").values())[1:]
    seen = sum(u["rows_seen"] for own in steps for u in own)
    most = [max(u["rows_given"] for u in own) for own in steps]
    given = [sum(u["rows_given"] for u in own) for own in steps]
    # The ranks may each take their own part of one batch, so that only a rank's share is known.
    if len(steps) < _STEPS or seen > 0.75 * sum(most):
        return
    later = [update for own in steps for update in own]
    for rows in lasting(later, lambda u: u["rows_seen"] < u["rows_given"], _STEPS):
        message = (
            f"only {seen / sum(given):.0%} of the samples that the DataLoader gives reach the model"
        )
        counted = (
            f"it gave {sum(given):,} in {count(len(steps), 'step')}, and the model got {seen:,}"
        )
        cause = "the loop skips batches, takes two and uses one, or cuts each batch short"
        yield rows, (updates[0]["step"], "warning", message, counted, cause)


def _stale_batch(context: RuleContext, loaders: list[Row]) -> Iterator[tuple[list[Row], Verdict]]:
    fresh = [
        loader
        for loader in loaders
        if loader["trained"] >= 5
        and any(len({c for _, c in own}) >= 5 for _, own in _batches(loader))
    ]
    for row in context.rows("setup/constant_inputs") if fresh else ():
        message = "the model gets the same batch on every step, while the DataLoader gives new ones"
        seen = f"its inputs have the same fingerprints in all {row['n_steps']} captured steps"
        yield (
            fresh,
            (row["second"], "warning", message, seen, "the loop uses a variable from before it"),
        )


def _sorted_by_class(context: RuleContext, loaders: list[Row]) -> Iterator[Finding]:
    if not loaders or any("Sequential" not in loader["samplers"][-1] for loader in loaders):
        return
    batches = [each for update in facts(context, "update") for each in passes(update)]
    full = [each for each in batches if each.get("counted", 0) >= 8]
    alike = [each for each in full if each["lowest"] == each["highest"]]
    if len(alike) >= max(5, 0.75 * len(batches)):
        yield about(
            alike,
            model_input(context, ""),
            "warning",
            "each batch holds a single class, and the DataLoader does not shuffle",
            f"all labels are equal in {len(alike)} of the first {len(batches)} batches",
            causes=("the data set is sorted by class; pass shuffle=True",),
        )


def _find(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    loaders = [loader for loader in facts(context, "loader") if loader["trained"] >= _STEPS]
    yield from _sorted_by_class(context, loaders)
    found = []
    for check in (_workers_agree, _restarts, _badly_split, _short_batches):
        if own := [(loader, verdict) for loader in loaders if (verdict := check(loader))]:
            found.append(([loader for loader, _ in own], own[0][1]))
    found += filter(None, [_ranks_overlap(loaders)])
    for rows, (step, severity, message, seen, cause) in found or [
        *_samples_lost(context),
        *_stale_batch(context, loaders),
    ]:
        tensor = model_input(context, "") | {"step": step}
        yield about(rows, tensor, severity, message, seen, causes=(cause,))


BAD_LOADER = Rule("bad_loader", _find, needs=needs_setup, causes=(), explains=("replayed_data",))
