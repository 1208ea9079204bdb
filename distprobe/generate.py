"""Continue prompts with a checkpoint, to see whether it still writes.

python -m distprobe.generate checkpoint=runs/latest prompt='The for statement'
python -m distprobe.generate model=hf model.path=distilgpt2 prompt_file=prompts.txt
"""

import sys
from collections.abc import Sequence
from typing import Any

from distprobe.cli.config.sections import build
from distprobe.cli.entrypoint import is_first_rank, run_entrypoint
from distprobe.workload.config import GenerateConfig


def _generate(config: dict[str, Any]) -> int:
    job = build(GenerateConfig, config)
    if is_first_rank():
        from distprobe.workload.jobs.generate import run_generate

        run_generate(job)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_entrypoint("generate", __doc__, _generate, sys.argv[1:] if argv is None else argv)


if __name__ == "__main__":
    sys.exit(main())
