"""`distprobe.tokens`: builds a token folder, audits it and reports."""

from dataclasses import asdict

from distprobe.format.atomic import write_json
from distprobe.format.errors import ConfigError
from distprobe.format.wording import count, some
from distprobe.workload.config import TokensConfig
from distprobe.workload.data.audits import AuditedSplit, audit_split
from distprobe.workload.data.batch_timing import time_batches
from distprobe.workload.data.corpus import Split, corpus_splits
from distprobe.workload.data.corpus_files import CorpusFiles, find_corpus_files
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


def _say_files(files: CorpusFiles) -> None:
    for name, found in files.splits.items():
        line = f"reading {count(len(found), 'file')} for {name}: {some(list(map(str, found)))}"
        print(line if line.isprintable() else ascii(line)[1:-1])
    for line in files.left_out_lines():
        print(line)


def run_tokens(job: TokensConfig) -> bool:
    """Build the tokens, unless `data.path` is a token folder, and say whether all audits pass."""
    sources: dict[str, Split] = {}
    folder, files = job.output, CorpusFiles()
    if job.data.path and is_token_folder(job.data.path):
        folder = job.data.path
    else:
        files = find_corpus_files(job.data)
        _say_files(files)
        sources = corpus_splits(job.data, files)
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
    summary = [f"{len(audits) - failed} of {len(audits)} audits passed"]
    if files.left_out:
        summary.append(
            f"{len(files.left_out):,} of the files and folders left out, as listed above"
        )
    cut = [name for name, entry in manifest.splits.items() if entry.tokens == job.data.max_tokens]
    if cut and sources:
        summary.append(f"{some(cut)} stopped at data.max_tokens={job.data.max_tokens}")
    print(f"\n{'; '.join(summary)}")
    if sources:
        report = {
            "ok": not failed,
            "audits": audits,
            "microseconds_per_batch": timings,
            "files": {
                name: [str(path) for file in found for path in file.paths]
                for name, found in files.splits.items()
            },
            "left_out": {str(path): reason for path, reason in files.left_out.items()},
        }
        write_json(folder / "audit.json", {"format_version": FORMAT_VERSION, **report})
        print(f"wrote {folder}; train on it with data.path={folder}")
    return not failed
