"""The ranges that each way of computing P V quantises to. The CUDA kernels and their reference both read them here."""

from __future__ import annotations

from ..cards import PV

P_MAX = {PV.FP8: 448.0, PV.FP8_HALF: 224.0, PV.INT8: 254.0, PV.FP16: 1024.0, PV.FP16_HALF: 128.0}
"""The unnormalised probability of a tile's best key. 254 leaves room for the error of a rounded exponent."""
V_MAX = {PV.FP8: 448.0, PV.FP8_HALF: 2.25, PV.INT8: 127.0, PV.FP16: 1024.0, PV.FP16_HALF: 3.5}
"""A tile's largest value. In an fp16 accumulator, P_MAX x V_MAX x 128 keys must fit, with their rounding."""
LOUD_VALUE_RATIO = {PV.FP8: 32.0, PV.FP8_HALF: 8.0, PV.INT8: 2.0, PV.FP16: 32.0, PV.FP16_HALF: 32.0}
"""How much larger than the others a value may be before a scale that they share costs them precision."""
OUTLIER_RATIO = 4.0
"""A token whose value is this many times the usual in its tile takes no part in the channels' means and scales."""
LEAST_SAMPLED_RANGE = {PV.FP8: 1 / 16, PV.FP16: 1 / 16}
"""These types have range enough to take the channels' scales from a sample. No channel's is then less than this share
of a usual token's largest value, because the tokens in between may fill one that the sample finds empty."""
UNEVEN_RATIO = {PV.INT8: 4.0, PV.FP8_HALF: 16.0}
"""Where a tile's largest value is this many times its median token's, each token gets a scale of its own. The other
types have range enough to do without."""
MAX_TOKEN_SHIFT = 14
"""That scale is a power of two, in four bits."""
P_MAX_BYTE = {PV.FP8: 126, PV.FP8_HALF: 118}
"""P_MAX in e4m3, for Hopper's softmax, which takes a byte to be linear in the score. With this mantissa, that
approximation errs as much for the best key as for the average one."""
GENTLE_SLOPE = 128 / 2048
"""Below this slope, that softmax would run out of fp16's 2,048 evenly spaced integers before it ran out of bytes."""
