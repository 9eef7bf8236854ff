"""Ranks that a launcher gives, on two machines that are network namespaces."""

import json
import os
import subprocess
import sys

import pytest

from shardparity import UsageError
from shardparity.processes.launch import Launch

ADDRESSES = ("10.77.0.1", "10.77.0.2")


@pytest.fixture
def machines(program):
    """The start of a command on each."""
    ip, names = program("ip"), [f"shardparity-{os.getpid()}-{number}" for number in range(2)]
    if os.geteuid() and not os.environ.get("SHARDPARITY_ALL_PROGRAMS"):
        pytest.skip("network namespaces need root")
    commands = [f"netns add {name}" for name in names]
    commands.append(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
    for name, address in zip(names, ADDRESSES, strict=True):
        commands += [
            f"-n {name} {each}" for each in (f"addr add {address}/24 dev wire", "link set wire up", "link set lo up")
        ]
    try:
        for command in commands:
            subprocess.run([ip, *command.split()], check=True)
        yield [[ip, "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run([ip, "netns", "delete", name], check=False)


@pytest.mark.slow
def test_torchrun_on_two_machines_survives_a_hang_and_reports_once(machines, folder, project_root):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-addr={ADDRESSES[0]}"]
    words = [
        "-m",
        "shardparity",
        "run",
        "--models=BertModel,BertForMaskedLM",
        "--tp=2",
        "--checks=forward",
        "--timeout=8",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "wire", "PYTHONPATH": str(project_root / "tests" / "subjects")}
    nodes = [
        subprocess.Popen(
            [*machine, *launcher, f"--node-rank={node}", *words, "--parallelizer=nights:hanging", f"--out={node}.json"],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for node, machine in enumerate(machines)
    ]
    try:
        printed = nodes[0].communicate(timeout=240)[0], nodes[1].communicate(timeout=60)[0]
    finally:
        for node in nodes:
            node.terminate()
    hung, passed = json.loads((folder / "0.json").read_text())["results"]
    assert (hung["outcome"], passed["outcome"], nodes[0].returncode) == ("timeout", "pass", 1)
    assert "rank 1 stood in hanging" in hung["message"]
    assert (printed[1], (folder / "1.json").exists()) == ("", False)


@pytest.mark.parametrize(
    ("variables", "launch"),
    [
        ({}, None),
        ({"WORLD_SIZE": "1", "RANK": "0"}, None),
        ({"WORLD_SIZE": "4", "RANK": "3", "LOCAL_RANK": "1"}, Launch(3, 4, 1)),
        ({"RANK_SIZE": "8", "RANK_ID": "5", "DEVICE_ID": "2"}, Launch(5, 8, 2)),
    ],
)
def test_a_sites_variables_are_honoured(monkeypatch, variables, launch):
    monkeypatch.setattr(os, "environ", variables | {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500"})
    assert Launch.from_environment() == launch


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"WORLD_SIZE": "two"}, "whole number"),
        ({"WORLD_SIZE": "2"}, "no RANK"),
        ({"WORLD_SIZE": "2", "RANK": "1"}, "MASTER_ADDR"),
    ],
)
def test_half_a_launch_is_refused(monkeypatch, variables, message):
    monkeypatch.setattr(os, "environ", variables)
    with pytest.raises(UsageError, match=message):
        Launch.from_environment()
