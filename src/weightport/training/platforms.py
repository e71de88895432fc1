"""Choosing JAX's platform from a config value."""

import os
import sys

from weightport.core.errors import ConfigError

_VARIABLE = "JAX_PLATFORM_NAME"


def choose_jax_platform(platform: str) -> None:
    """Make JAX run on `cpu`, `gpu`, `tpu` or a plugin's platform. `auto` leaves the choice to JAX.

    A platform that the environment names wins. Call this before JAX first computes; importing it earlier is fine.
    """
    if not isinstance(platform, str) or not platform.strip().isidentifier():
        raise ConfigError(f"{platform!r} is not a JAX platform. Write auto, cpu, gpu or tpu.")
    platform = platform.strip().lower()
    if platform == "auto" or os.environ.get(_VARIABLE) or os.environ.get("JAX_PLATFORMS"):
        return
    if (jax := sys.modules.get("jax")) is not None:
        if not sys.modules["jax._src.xla_bridge"].backends_are_initialized():
            jax.config.update("jax_platform_name", platform)
        elif jax.default_backend() != {"cuda": "gpu", "rocm": "gpu"}.get(platform, platform):
            raise ConfigError(
                f"JAX already runs on {jax.default_backend()}, so {platform!r} comes too late. "
                "Choose the platform before the first array is made."
            )
    os.environ[_VARIABLE] = platform
