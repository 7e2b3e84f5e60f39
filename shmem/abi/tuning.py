"""The crossover points that are compiled in. `job.tuning.Tuning` has the others."""

# Up to this size, releasing the GIL would be a noticeable part of a collective or kernel call.
KEEP_GIL_BYTES = 32 << 10
# The same for a put or get, which makes one copy and never waits.
KEEP_GIL_COPY_BYTES = 2 * KEEP_GIL_BYTES
# Up to this size, running an operation inline costs less than waking a thread for it.
MAX_INLINE_BYTES = 256 << 10
# From this size, transposing costs more than negotiating Fortran order with a synchronization.
MIN_FORTRAN_PATH_BYTES = 256
# Below this size, copying an array out of a received frame takes less time than a view of it.
OUT_OF_BAND_BYTES = 256 << 10
# A kernel uses the thread pool if it touches this much memory, or last took this long.
MIN_PARALLEL_BYTES = 1 << 20
MIN_PARALLEL_NS = 100_000
