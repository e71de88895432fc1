"""Small trainers with dropout, a schedule and random batches. As a program: train, and be killed during a save."""

import os
import signal
import sys

import numpy as np

import weightport as wp

STEPS = 6


def with_optax():
    import jax
    import jax.numpy as jnp
    import optax

    optimizer = optax.chain(optax.clip(1.0), optax.adamw(optax.linear_schedule(0.1, 0.01, STEPS)))
    params = {"w": jnp.ones((4, 3)), "b": jnp.zeros(3, jnp.bfloat16)}

    def update(state):
        key, batch = jax.random.split(state["key"])
        loss = lambda params: jnp.mean((jax.random.normal(batch, (8, 4)) @ params["w"] + params["b"]) ** 2)  # noqa: E731
        updates, moments = optimizer.update(jax.grad(loss)(state["params"]), state["optimizer"], state["params"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "optimizer": moments, "key": key, "count": state["count"] + 1}

    state = {"params": params, "optimizer": optimizer.init(params), "key": jax.random.key(0), "count": 0}
    return state, jax.jit(update, donate_argnums=0)


def with_torch():
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 5), torch.nn.BatchNorm1d(5), torch.nn.Dropout(), torch.nn.Linear(5, 1)
    )
    optimizer = torch.optim.AdamW([{"params": model[0].parameters()}, {"params": model[1:].parameters(), "eps": 1e-3}])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=STEPS + 1)

    def update(state):
        optimizer.zero_grad()
        model(torch.from_numpy(state["data"].random((8, 4), np.float32))).square().mean().backward()
        optimizer.step()
        schedule.step()
        return state

    generators = {"dropout": torch.default_generator, "data": np.random.default_rng(0)}
    return {"model": model, "optimizer": optimizer, "schedule": schedule, **generators}, update


def with_mlx():
    import mlx.core as mx
    from mlx import nn, optimizers

    mx.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm(5), nn.Dropout(), nn.Linear(5, 1))
    optimizer = optimizers.Adam(optimizers.linear_schedule(0.1, 0.01, STEPS), bias_correction=True)

    def update(state):
        key, batch = mx.random.split(state["key"])
        _, gradients = nn.value_and_grad(model, lambda: model(mx.random.normal((8, 4), key=batch)).square().mean())()
        optimizer.update(model, gradients)
        return state | {"key": key}

    return {"model": model, "optimizer": optimizer, "key": mx.random.key(0), "dropout": mx.random.state}, update


TRAINERS = {"optax": with_optax, "torch": with_torch, "mlx": with_mlx}


def train(framework, folder, killed_at=None):
    state, update = TRAINERS[framework]()
    with wp.CheckpointManager(folder, keep=2) as manager:
        if manager.steps():
            state = manager.restore(like=state).state
        for step in range((manager.latest() or 0) + 1, STEPS + 1):
            state = update(state)
            if step == killed_at:
                manager.wait()
                os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
            manager.save(step, state, background=True)


if __name__ == "__main__":
    train(sys.argv[1], sys.argv[2], int(sys.argv[3]))
