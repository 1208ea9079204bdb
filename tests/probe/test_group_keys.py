"""`dp_group`, `tp_group`, `shard_dims` and `first_rank`, as a command line gives them."""

import os
import re

import numpy as np
import pytest

from distprobe import ConfigError
from distprobe.cli.config.compose import compose_config
from distprobe.cli.probe_request import attach_keys
from distprobe.probe.settings import parse_settings

NOT_YET = None


def neighbours():
    return [int(os.environ["RANK"]), int(os.environ["RANK"]) ^ 1]


@pytest.fixture
def declared(monkeypatch):
    def declared(rank, *typed):
        monkeypatch.setenv("WORLD_SIZE", "12")
        monkeypatch.setenv("RANK", str(rank))
        return parse_settings(**attach_keys(compose_config("run", typed))).declared

    return declared


@pytest.mark.parametrize("rank", [0, 3, 5, 6, 10])
def test_sizes_follow_megatrons_order_of_ranks(declared, rank):
    grid = np.arange(12).reshape(2, 3, 2)
    stage, replica, piece = np.argwhere(grid == rank)[0]
    found = declared(rank, "tp_group=2", "dp_group=3", "first_rank=[0,6]")
    assert found.tp == tuple(grid[stage, replica])
    assert found.dp == tuple(grid[stage, :, piece])
    assert found.first_rank == grid[stage].min()


def test_a_group_can_be_a_function_a_range_or_a_list_of_groups(declared):
    found = declared(3, f"tp_group={__name__}.neighbours", "dp_group=[[0,2],[1,3]]")
    assert (found.tp, found.dp) == ((3, 2), (1, 3))
    assert declared(3, "dp_group=0-3").dp == (0, 1, 2, 3)


def test_shard_dims_maps_patterns_to_dimensions(declared):
    found = declared(0, "tp_group=2", "shard_dims={*.up.weight:0,head.weight:[1,5]}").shard_dims
    found = [(pattern.text, dim, size) for pattern, dim, size in found]
    assert found == [("*.up.weight", 0, None), ("head.weight", 1, 5)]


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        (["tp_group=5"], "tp_group has size 5; that must divide the world size, 12"),
        (["tp_group=0"], "tp_group has size 0"),
        (["tp_group=4", "dp_group=2"], "that times tp_group's 4 must divide"),
        (["dp_group=[[0,1],[4,5]]"], "exactly one group must hold rank 3"),
        (["dp_group=os.absent"], "dp_group=os.absent failed: AttributeError"),
        ([f"dp_group={__name__}.NOT_YET"], "is None when the model is first called"),
        (["first_rank=[4,8]"], "first_rank is [4, 8] on rank 3"),
        (["shard_dims={a:0}"], "needs tp_group as well"),
    ],
)
def test_a_wrong_layout_is_one_message(declared, typed, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        declared(3, *typed)
