// Orders queries and keys so that each block holds tokens that behave alike. The version in plain torch explains the
// method. Sums are of integers or in a fixed order, so results repeat bit for bit. In order of launch:
//   sketch_separate, or sketch_shared if queries and keys share one order
//   split_long_runs or split_short_runs, once for each level of the tree
//   fit_summaries, if skipped tiles are summarised
#include "regroup/sketch.cuh"
#include "regroup/median_split.cuh"
#include "regroup/fit_summaries.cuh"
