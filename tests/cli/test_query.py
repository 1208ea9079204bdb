"""`distprobe query`."""

import csv
import io
import json

import pytest

from distprobe.cli import main
from tests.analysis.runs import row, write_run

NAME = '=a,"b"\x1b[31m[red]'


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    rows = [row([-1.5], name=NAME), row([1.0], kind="saved_param", slot="c")]
    return str(write_run(tmp_path_factory.mktemp("run"), rows).root)


def test_json_is_strict_and_keeps_every_column(root, capsys):
    sql = "SELECT name, name, sum(numel) n, 'nan'::DOUBLE x, [-1 / 0.0] y"
    sql += " FROM shards GROUP BY 1 ORDER BY 1"
    assert main(["query", root, sql, "--json"]) == 0
    first = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)[0]
    assert first == {"name": NAME, "name_1": NAME, "n": 1, "x": "NaN", "y": ["-Infinity"]}


def test_csv_keeps_numbers_exact_and_names_from_running_as_formulas(root, capsys):
    main(
        [
            "query",
            root,
            "SELECT name, mean / 7 m, lr, global_shape FROM summary WHERE mean < 0",
            "--csv",
        ]
    )
    assert list(csv.reader(io.StringIO(capsys.readouterr().out))) == [
        ["name", "m", "lr", "global_shape"],
        [f"'{NAME}", repr(-1.5 / 7), "", "[1]"],
    ]


def test_a_table_shows_names_as_text(root, capsys):
    main(["query", root, "SELECT name, mean FROM summary WHERE mean < 0"])
    assert capsys.readouterr().out.split() == ["name", "mean", '=a,"b"\\x1b[31m[red]', "-1.5"]


def test_unchecked_checkpoints_are_mentioned_on_stderr(root, capsys):
    assert main(["query", root, "FROM checkpoints", "--json"]) == 0
    printed = capsys.readouterr()
    assert (json.loads(printed.out), "unchecked" in printed.err) == ([], True)


@pytest.mark.parametrize(
    "sql",
    ["SELEC 1", "SELECT rsm FROM summary", "SELECT name::INT FROM shards", "", "SELECT '\udcff'"],
)
def test_bad_sql_exits_2_with_a_message(root, capsys, sql):
    assert main(["query", root, sql]) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.startswith("distprobe: ")) == ("", True)
