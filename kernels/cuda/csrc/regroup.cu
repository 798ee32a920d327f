// Orders queries and keys so that each block holds tokens that behave alike. kernels/regroup.py explains the method.
// Sums are of integers or in a fixed order, so results repeat bit for bit.
#include "sketch.cuh"
#include "split.cuh"
#include "weigh.cuh"
