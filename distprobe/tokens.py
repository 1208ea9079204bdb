"""Turn a corpus into token files, and audit them and their loader.

python -m distprobe.tokens data.path=corpus.jsonl output=tokens/
python -m distprobe.tokens data.path=tokens/ benchmark=true    # audit what is built
"""

import sys
from collections.abc import Sequence
from typing import Any

from distprobe.cli.config.sections import build
from distprobe.cli.entrypoint import is_first_rank, run_entrypoint
from distprobe.workload.config import TokensConfig


def _tokens(config: dict[str, Any]) -> int:
    job = build(TokensConfig, config)
    if not is_first_rank():
        return 0
    from distprobe.workload.jobs.tokens import run_tokens

    return 0 if run_tokens(job) else 1


def main(argv: Sequence[str] | None = None) -> int:
    return run_entrypoint("tokens", __doc__, _tokens, sys.argv[1:] if argv is None else argv)


if __name__ == "__main__":
    sys.exit(main())
