"""What a trainer needs: checkpoints of its state, and checks of its config and statistics."""

from weightport.storage.configs import resolve_path
from weightport.training.manager import CheckpointManager, Restored
from weightport.training.platforms import choose_jax_platform
from weightport.training.presets import preset
from weightport.training.scopes import check_config
from weightport.training.statistics import load_stats, stats_digest

__all__ = [
    "CheckpointManager",
    "Restored",
    "check_config",
    "choose_jax_platform",
    "load_stats",
    "preset",
    "resolve_path",
    "stats_digest",
]
