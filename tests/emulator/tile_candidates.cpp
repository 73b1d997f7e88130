// The kernels of the tile sweep, built for the host.

#include "gpu/tile_candidates.cu"
