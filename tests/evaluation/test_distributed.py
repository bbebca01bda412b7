import socket
import subprocess
import sys

import pytest
import torch
from evaluation import distributed_worker
from helpers import are_identical, assert_close


@pytest.fixture(scope="module")
def outputs_by_rank(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        subprocess.run(
            [*torchrun, *address, distributed_worker.__file__, output_directory],
            check=True,
            timeout=300,
        )
    return [torch.load(output_directory / str(rank)) for rank in range(3)]


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("directions", distributed_worker.DIRECTIONS, ids=repr)
@pytest.mark.parametrize("split", ["data", "probes"])
def test_ranks_match_each_other_and_single_process(outputs_by_rank, split, directions, dropout):
    results, counts = zip(
        *(outputs[split, repr(directions), dropout] for outputs in outputs_by_rank), strict=True
    )
    assert are_identical(results[1], results[0])
    assert are_identical(results[2], results[0])
    expected, expected_count = distributed_worker.train(
        distributed_worker.DATA, directions, dropout, 0
    )
    if split == "probes":
        assert are_identical(results[0], expected)
        # Each of the 3 ranks makes the base calls, including those of the noise check.
        assert max(counts) <= expected_count / 3 + 14
    elif not dropout:
        assert_close(results[0], expected, 1e-8)


@pytest.mark.parametrize(
    ("case", "messages"),
    [
        ("raises", ["failed on rank 1", "division by zero", "failed on rank 1"]),
        ("nan", ["objective 0 is nan at a probe along coordinate 1"] * 3),
        ("different data", ["needs the same losses on every rank"] * 3),
    ],
)
def test_failure_on_one_rank_aborts_step_on_all_ranks(outputs_by_rank, case, messages):
    for outputs, expected in zip(outputs_by_rank, messages, strict=True):
        message, is_unchanged, after_next_step = outputs[case]
        assert expected in message
        assert is_unchanged
        assert_close(after_next_step, [0.9] * 4, 1e-3)
