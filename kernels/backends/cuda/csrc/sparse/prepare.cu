// All of sparse attention on gathered units but its attention kernel, as one program. In order of launch:
//   attend_exact_rows, merge_splits and choose_scales, after which the tokens are regrouped
//   pack_nodes and rank_units
//   merge_splits, after the attention kernel's sample pass, and attend_crowded_heads
//   select_units before each of its other passes, and add_loud_tokens and measure_error after it
#include "sparse/exact_rows.cuh"
#include "sparse/merge_splits.cuh"
#include "sparse/choose_scales.cuh"
#include "sparse/pack_nodes.cuh"
#include "sparse/rank_units.cuh"
#include "sparse/select_units.cuh"
#include "sparse/add_loud_tokens.cuh"
#include "sparse/crowded_heads.cuh"
#include "sparse/measure_error.cuh"
