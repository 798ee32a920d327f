// Everything that runs before an attention kernel, as one program.
#include "measure.cuh"
#include "pack.cuh"
#include "route.cuh"
