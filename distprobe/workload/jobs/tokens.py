"""`distprobe.tokens`: builds a token folder, audits it and reports."""

from dataclasses import asdict
from pathlib import Path

from distprobe.format.atomic import write_json
from distprobe.format.errors import ConfigError
from distprobe.workload.config import TokensConfig
from distprobe.workload.data.audits import AuditedSplit, audit_split
from distprobe.workload.data.batch_timing import time_batches
from distprobe.workload.data.corpus import Split, corpus_splits
from distprobe.workload.data.token_files import (
    MANIFEST,
    is_token_folder,
    manifest_tokenizer,
    map_tokens,
    read_manifest,
    staging_folder,
    write_tokens,
)
from distprobe.workload.data.tokenizer import load_tokenizer
from distprobe.workload.records import FORMAT_VERSION

# The built-in GPT's default context.
_DEFAULT_WINDOW = 64


def _build(job: TokensConfig, splits: dict[str, Split]) -> None:
    """Fill `job.output`. Building the same tokens again is fine; replacing others is not."""
    output = job.output
    taken = ConfigError(f"output {output} holds other files; choose a new folder, or remove it")
    if output.is_file() or (any(output.glob("[!.]*")) and not is_token_folder(output)):
        raise taken
    tokenizer = load_tokenizer(job.tokenizer) if job.tokenizer else None
    # A folder that exists may be a mount point, so it is filled and not replaced.
    with staging_folder(output if output.exists() else output.parent) as staged:
        write_tokens(staged, splits, tokenizer, job.data)
        if not output.exists():
            staged.rename(output)
        elif not is_token_folder(output):
            for path in sorted(staged.iterdir(), key=lambda path: path.name == MANIFEST):
                path.rename(output / path.name)
        elif read_manifest(output) != read_manifest(staged):
            raise taken


def run_tokens(job: TokensConfig) -> bool:
    """Build the tokens, unless `data.path` is a token folder, and say whether all audits pass."""
    sources: dict[str, Split] = {}
    folder: Path = job.output
    if job.data.path and is_token_folder(job.data.path):
        folder = job.data.path
    else:
        sources = corpus_splits(job.data)
        _build(job, sources)
    manifest, tokenizer = read_manifest(folder), manifest_tokenizer(folder)
    window = job.data.window or _DEFAULT_WINDOW
    print(f"{folder}: {manifest.dtype} tokens, {tokenizer.vocab_size} pieces", flush=True)

    audits, timings = [], None
    for name, entry in manifest.splits.items():
        tokens = map_tokens(folder, name)
        split = AuditedSplit(folder, entry, tokens, tokenizer, sources.get(name), window, job.train)
        print(f"\n{name} ({entry.file})", flush=True)
        for audit, verdict in audit_split(split, trains=name == "train").items():
            print(f"  {'ok' if verdict.ok else 'FAILED':8}{audit:17}{verdict.message}")
            audits.append({"split": name, "audit": audit, **asdict(verdict)})
        if job.benchmark and timings is None and len(tokens) > window:
            timings = time_batches(tokens, window, job.train)
    if timings:
        print(f"\nmicroseconds per batch of {job.train.batch_size} x {window}")
        for way, time in timings.items():
            print(f"  {way:18}{time:10.1f}{'  (the trainer uses this)' * (way == 'gather')}")

    failed = sum(not audit["ok"] for audit in audits)
    print(f"\n{len(audits) - failed} of {len(audits)} audits passed")
    if sources:
        report = {"ok": not failed, "audits": audits, "microseconds_per_batch": timings}
        write_json(folder / "audit.json", {"format_version": FORMAT_VERSION, **report})
        print(f"wrote {folder}; train on it with data.path={folder}")
    return not failed
