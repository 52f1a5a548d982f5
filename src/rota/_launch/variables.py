"""What a rank sees in its environment.

A step's environment travels as its difference from the job's. So what belongs to a node stays that node's, and the
job's secrets do not cross the network.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from rota._launch.layout import Place

    Changes = dict[str, str | None]

_OF_A_RANK = (
    *("ROTA_STEP", "ROTA_RANK", "ROTA_SIZE", "ROTA_LOCAL_RANK", "ROTA_LOCAL_SIZE", "ROTA_NODE_RANK", "ROTA_PROGRAM"),
    "ROTA_HEARTBEAT",
)
_OF_TORCH = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT")
_GPUS = "CUDA_VISIBLE_DEVICES"


def outside_ranks(environment: Mapping[str, str]) -> dict[str, str]:
    """What a rank starts is not that rank."""
    if "ROTA_STEP" not in environment:
        return dict(environment)
    from rota._launch.launchers import INHERITED

    gone = (*_OF_A_RANK, *_OF_TORCH)
    return {name: value for name, value in environment.items() if name not in gone and not name.startswith(INHERITED)}


def for_another_job(environment: Mapping[str, str]) -> dict[str, str]:
    """Nor may a job be pointed at files that go when this one ends."""
    folder = os.path.dirname(environment["ROTA_HOSTFILE"])
    ours = (f"{folder}/",) if os.path.basename(folder).startswith("rota-") else ()
    kept = outside_ranks(environment).items()
    return {name: value for name, value in kept if name != "ROTA_SCRATCH" and not value.startswith(ours)}


def changes_of(base: Mapping[str, str], environment: Mapping[str, str]) -> Changes:
    wanted = outside_ranks(environment)
    changes: Changes = {name: None for name in base.keys() - wanted.keys() if not name.startswith("ROTA_")}
    changes |= {name: value for name, value in wanted.items() if base.get(name) != value}
    changes.pop(_GPUS, None)
    return changes


def changed(base: Mapping[str, str], changes: Changes) -> dict[str, str]:
    return {name: value for name, value in {**base, **changes}.items() if value is not None}


def with_prefix(environment: Mapping[str, str], prefix: str) -> dict[str, str]:
    before = {"PATH": environment.get("PATH", os.defpath), "LD_LIBRARY_PATH": environment.get("LD_LIBRARY_PATH")}
    folders = {"PATH": f"{prefix}/bin", "LD_LIBRARY_PATH": f"{prefix}/lib"}
    return {**environment, **{name: ":".join(filter(None, (folders[name], before[name]))) for name in folders}}


def of_place(place: Place, size: int, gpus: list[str]) -> dict[str, str]:
    numbers = {
        "ROTA_RANK": place.rank,
        "ROTA_SIZE": size,
        "ROTA_LOCAL_RANK": place.local_rank,
        "ROTA_LOCAL_SIZE": place.local_size,
        "ROTA_NODE_RANK": place.node_rank,
        "ROTA_PROGRAM": place.program,
    }
    own_gpus = {} if place.gpus is None else {_GPUS: ",".join(gpus[each] for each in place.gpus)}
    return {name: str(number) for name, number in numbers.items()} | own_gpus
