// Orders queries and keys so that neighbours behave alike. eager/regroup.py explains the method.
// Sums are of integers or in a fixed order, so results repeat bit for bit. In order of launch:
//   fit_probes
//   sketch_tokens
//   split_long_runs, once for each level of the tree above SEGMENT tokens
//   sort_segments
#include "regroup/fit_probes.cuh"
#include "regroup/sketch.cuh"
#include "regroup/split_long_runs.cuh"
#include "regroup/sort_segments.cuh"
