"""JAX's persistent compilation cache, which spares a second run its compiles."""

import os
import warnings

import jax
import platformdirs


def enable() -> None:
    # A full disk or a damaged entry costs a compile, which is not worth a message.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    folder = os.environ.get("JAX_COMPILATION_CACHE_DIR", platformdirs.user_cache_dir("jaxmap"))
    if not folder:
        return
    if "://" not in folder:
        try:
            os.makedirs(folder, 0o700, exist_ok=True)  # private, since JAX runs what it holds
        except OSError:
            jax.config.update("jax_enable_compilation_cache", False)
            return
    jax.config.update("jax_compilation_cache_dir", folder)
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        # A fit makes several compiles that are each below JAX's threshold of a second.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
