"""Where the ranks come from: torchrun, or the leader itself. Nothing here imports torch."""

import os
import subprocess
import sys
from typing import NamedTuple

from edgespec_protocols.errors import ModelError

LOOPBACK = "127.0.0.1"
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


class Launch(NamedTuple):
    """This process's place among the ranks that a launcher has started."""

    rank: int
    num_local_ranks: int
    """Those on this machine."""


def find_launch(num_ranks: int) -> Launch | None:
    """Return None if no launcher has started ranks. Raises `ModelError` if they are not so many."""
    variables = os.environ
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= variables.keys():
        return None
    if num_ranks == 1 and "TORCHELASTIC_RUN_ID" not in variables:  # a cluster sets them for any job
        return None
    if (size := variables["WORLD_SIZE"]) != str(num_ranks):
        raise ModelError(
            f"WORLD_SIZE is {size}, and --tensor-parallel is {num_ranks}. "
            f"Give --tensor-parallel {size}, or have torchrun start as many ranks as that says."
        )
    if num_ranks == 1:
        return None
    return Launch(int(variables["RANK"]), int(variables.get("LOCAL_WORLD_SIZE", 1)))


def count_local_ranks(num_ranks: int) -> int:
    launch = find_launch(num_ranks)
    return launch.num_local_ranks if launch else num_ranks


def start_followers(num_ranks: int, store_port: int) -> dict[int, "subprocess.Popen[bytes]"]:
    """Start them as torchrun would. They and this process will listen on loopback only."""
    interface = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(dict.fromkeys(_INTERFACE_VARIABLES, interface), LOCAL_RANK="0")
    shared = os.environ | {
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(store_port),
        "WORLD_SIZE": str(num_ranks),
        "LOCAL_WORLD_SIZE": str(num_ranks),
        "TRANSFORMERS_VERBOSITY": "error",  # the leader gives the same warnings
    }
    return {
        rank: subprocess.Popen(
            [sys.executable, "-P", "-m", str(__package__)],
            stdin=subprocess.PIPE,
            env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            process_group=0,  # Ctrl-C is for the leader
        )
        for rank in range(1, num_ranks)
    }
