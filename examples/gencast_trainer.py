"""A GenCast-style trainer: YAML config, checked statistics, and steps that survive a kill.

    python examples/gencast_trainer.py train PROJECT      # Kill it at any time; the same command resumes.
    python examples/gencast_trainer.py forecast PROJECT

PROJECT/stats holds GenCast's four statistics files (gs://dm_graphcast/gencast/stats/). The model is a toy: it denoises
the 12-hour change of one column of temperatures, drawn from those statistics in place of ERA5.
"""

import argparse
from pathlib import Path

import haiku as hk
import jax
import jax.numpy as jnp
import optax

import weightport as wp


def denoiser(config):
    def denoise(noisy, inputs, noise_level):
        features = jnp.concatenate([noisy / jnp.hypot(1, noise_level), inputs, jnp.log(noise_level)], axis=-1)
        return hk.nets.MLP([config["model"]["latent_size"], noisy.shape[-1]], activation=jax.nn.swish)(features)

    return hk.without_apply_rng(hk.transform(denoise))


def temperatures(stats):
    """The mean, the deviation and the deviation of the change, at each pressure level."""
    return [stats[f"{name}_by_level"]["temperature"].values for name in ("mean", "stddev", "diffs_stddev")]


def initial_params(config, stats, key):
    column = jnp.ones_like(temperatures(stats)[0])
    return denoiser(config).init(key, column, column, jnp.ones(1))


def train(config, stats, manager):
    settings, model = config["training"], denoiser(config)
    mean, deviation, change_deviation = temperatures(stats)
    optimizer = optax.adamw(settings["learning_rate"], *settings["betas"], eps=settings["epsilon"])

    def loss(params, key):
        weather, level, noise = jax.random.split(key, 3)
        now = mean + deviation * jax.random.normal(weather, (64, mean.size))
        later = now - 0.1 * (now - mean)
        target, noise_level = (later - now) / change_deviation, jnp.exp(jax.random.normal(level, (64, 1)))
        noisy = target + noise_level * jax.random.normal(noise, target.shape)
        return jnp.mean((model.apply(params, noisy, (now - mean) / deviation, noise_level) - target) ** 2)

    @jax.jit
    def update(state):
        key, batch = jax.random.split(state["key"])
        value, gradients = jax.value_and_grad(loss)(state["params"], batch)
        updates, moments = optimizer.update(gradients, state["optimizer_state"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "optimizer_state": moments, "key": key}, value

    key, first = jax.random.split(jax.random.key(settings["seed"]))
    params = initial_params(config, stats, first)
    done, state = 0, {"params": params, "optimizer_state": optimizer.init(params), "key": key}
    if manager.steps():
        restored = manager.restore(like=state, config=config, scope="resume")
        done, state = restored.step, restored.state
        print(f"resumed from step {done}")
    for step in range(done + 1, settings["steps"] + 1):
        state, value = update(state)
        if step % settings["save_every"] == 0:
            manager.save(step, state, config=config, metrics={"loss": value}, background=True)
            print(f"step {step}: loss {value:.4f}", flush=True)


def forecast(config, stats, manager):
    """Only the best step's parameters are read, and only what inference depends on must be unchanged."""
    like = jax.eval_shape(lambda: initial_params(config, stats, jax.random.key(0)))
    restored = manager.restore(manager.best(), like=like, subtree="params", config=config, scope="inference")
    sampler, model = config["sampler"], denoiser(config)
    mean, deviation, change_deviation = temperatures(stats)
    ends = (sampler[f"{end}_noise_level"] ** (1 / sampler["rho"]) for end in ("max", "min"))
    levels = jnp.linspace(*ends, sampler["num_noise_levels"]) ** sampler["rho"]
    now = mean + deviation
    change = levels[0] * jax.random.normal(jax.random.key(0), now.shape)
    for level, following in zip(levels, [*levels[1:], 0], strict=True):
        denoised = model.apply(restored.state, change, (now - mean) / deviation, level[None])
        change = denoised + (change - denoised) * following / level
    print(f"step {restored.step}: {now[-1]:.1f} K at 1000 hPa becomes {(now + change * change_deviation)[-1]:.1f} K")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["train", "forecast"])
    parser.add_argument("project", type=Path)
    parser.add_argument("--config", default=Path(__file__).with_suffix(".yaml"))
    options = parser.parse_args(arguments)

    config = wp.load_config(options.config)
    wp.training.choose_jax_platform(config["platform"])
    # The config keeps its relative paths, so the project can move; the digest notices other statistics.
    stats = wp.training.load_stats(wp.training.resolve_path(config["data"]["stats_dir"], options.project), "gencast")
    config["data"]["stats_digest"] = wp.training.stats_digest(stats)
    with wp.CheckpointManager(options.project / "run", keep=2, best_metric="loss", scopes="gencast") as manager:
        {"train": train, "forecast": forecast}[options.action](config, stats, manager)


if __name__ == "__main__":
    main()
