"""Reading msprobe's config.json."""

import json

import pytest

from distprobe import ConfigError
from distprobe.format.msprobe import read_config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding):
    task = {"grad_level": "L2", "param_list": ["module.é.weight"], "bounds": [-1, 0.5, 2.0]}
    document = {"task": "grad_probe", "dump_path": str(tmp_path), "grad_probe": task}
    document |= {"rank": [1], "step": [0, "3-5"], "level": "L0", "statistics": {"scope": []}}
    text = json.dumps(document, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    config = read_config(tmp_path / "config.json")
    assert [step for step in range(9) if step in config.steps] == [0, 3, 4, 5]
    assert (str(config.ranks), config.level, config.dump_path) == ("1", "L2", tmp_path)
    assert config.param_list == ("module.é.weight",)
    assert repr(config.bounds) == "(-1, 0.5, 2.0)"


def test_what_is_left_out_or_empty_takes_msprobes_default(tmp_path):
    (tmp_path / "config.json").write_text('{"dump_path": "dump", "rank": []}')
    config = read_config(tmp_path / "config.json")
    assert (str(config.steps), str(config.ranks), config.level) == ("all", "all", "L1")
    assert (config.param_list, config.bounds) == ((), (-1, 0, 1))
    assert config.dump_path.is_absolute()


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"dump_path": None}, "dump_path is None"),
        ({"task": "tensor"}, "only 'grad_probe' is supported"),
        ({"step": [-1]}, "step: cannot read '-1'"),
        ({"step": ["5-3"]}, "runs backward"),
        ({"rank": [True]}, "rank holds True"),
        ({"steps": [1]}, "did you mean 'step'"),
        ({"grad_probe": []}, "expected an object"),
        ({"grad_probe": {"grad_level": "L3"}}, "expected L0, L1 or L2"),
        ({"grad_probe": {"param_list": "w"}}, "a list of parameter names"),
        ({"grad_probe": {"bounds": [0, 0]}}, "strictly ascending"),
        ({"grad_probe": {"bounds": ["0"]}}, "a list of numbers"),
        ({"grad_probe": {"bounds": [float("nan")]}}, "a list of numbers"),
    ],
)
def test_a_wrong_config_is_refused_with_its_file_and_key(tmp_path, document, message):
    (tmp_path / "config.json").write_text(json.dumps({"dump_path": "dump", **document}))
    with pytest.raises(ConfigError, match=f"config.json: .*{message}"):
        read_config(tmp_path / "config.json")
