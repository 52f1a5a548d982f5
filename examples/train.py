"""Trains a small network on every rank, and carries on from its checkpoint when the gang is restarted.

rota run --nodes 2 --max-restarts 3 -- python examples/train.py weights.pt
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

STEPS, CHECKPOINT_EVERY = 1000, 50

dist.init_process_group("gloo")  # Finds the other ranks by the variables that rota sets.
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
network = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
optimizer = torch.optim.Adam(network.parameters(), lr=0.003)

# Rank 0 reads the checkpoint and hands it round, so the nodes need share no disk.
checkpoint = Path(os.environ["ROTA_CHECKPOINT_DIR"], "latest.pt")
saved = [torch.load(checkpoint) if rank == 0 and checkpoint.exists() else None]
dist.broadcast_object_list(saved)
done = 0
if state := saved[0]:
    network.load_state_dict(state["network"])
    optimizer.load_state_dict(state["optimizer"])
    done = state["step"]
if rank == 0:
    print(f"{size} ranks begin after step {done}", flush=True)

model = torch.nn.parallel.DistributedDataParallel(network)
for step in range(done + 1, STEPS + 1):
    # The batch depends only on the step and the rank, so a restarted run sees the same data.
    inputs = torch.randn(32, 8, generator=torch.Generator().manual_seed(step * size + rank))
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0 and step % CHECKPOINT_EVERY == 0:
        state = {"step": step, "network": network.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, checkpoint.with_suffix(".new"))
        checkpoint.with_suffix(".new").replace(checkpoint)  # A kill during the save leaves the last one whole.
        print(f"step {step}: loss {loss.item():.4f}", flush=True)

if rank == 0:
    torch.save(network.state_dict(), sys.argv[1])
dist.destroy_process_group()
