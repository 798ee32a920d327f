// Types and instructions that every card from Ampere on has. NVRTC brings no standard headers.
// variants.py defines the macros that each program is compiled with.
#pragma once

#define DEV __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#if BF16
#define ELEMENT "bf16"
#else
#define ELEMENT "f16"
#endif

typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef long long i64;

constexpr u32 WHOLE_WARP = ~0u;
constexpr float LOG2_E = 1.4426950409f;
constexpr float HUGE_FLOAT = 3e38f;
#define MINUS_INFINITY __uint_as_float(0xFF800000)
// Adding this to a float leaves the nearest integer in its low bits, and the other way round.
constexpr float MAGIC = 0x1.8p23f;
constexpr u32 MAGIC_BITS = 0x4B400000;

// Eight adjacent 16-bit elements: the unit of every load of Q, K and V and every store of the output.
struct __align__(16) Chunk { u32 pair[4]; };
constexpr int ROW_CHUNKS = HEAD_DIM / 8;

// A head narrower than HEAD_DIM is padded with zeros.
DEV Chunk load_chunk(const char* row, int index, int chunks) {
  const uint4 bits = index < chunks ? __ldg((const uint4*)row + index) : uint4{};
  return {{bits.x, bits.y, bits.z, bits.w}};
}

DEV float2 widen_halves(u32 pair) {
  float2 wide;
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
      : "=f"(wide.x), "=f"(wide.y) : "r"(pair));
  return wide;
}

DEV float element(const Chunk& chunk, int index) {
  const u32 pair = chunk.pair[index / 2];
  if (BF16) return __uint_as_float(index % 2 ? pair & 0xFFFF0000 : pair << 16);
  return index % 2 ? widen_halves(pair).y : widen_halves(pair).x;
}

// Saturates, because an average of values near fp16's limit can be rounded past it.
DEV u32 narrow(float low, float high) {
  u32 pair;
  asm("cvt.rn.satfinite." ELEMENT "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

DEV float exp2_fast(float x) { float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
DEV float log2_fast(float x) { float y; asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }

// fmaxf drops NaN, which would turn a broken input into a plausible output.
DEV float max_or_nan(float a, float b) { float y; asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }

// Combines x over the lanes whose numbers differ only in the bits from FIRST up to, but not including, END.
template <int FIRST, int END, typename T, typename Combine> DEV T across_lanes(T x, Combine combine) {
  UNROLL for (int bit = FIRST; bit < END; bit *= 2) x = combine(x, __shfl_xor_sync(WHOLE_WARP, x, bit));
  return x;
}
struct Sum { DEV float operator()(float a, float b) const { return a + b; } };
struct Min { DEV int operator()(int a, int b) const { return min(a, b); } };
struct Max { DEV float operator()(float a, float b) const { return max_or_nan(a, b); } };

// x, but the compiler cannot tell. It then works out what depends on x where that is needed, instead of
// holding it in registers through the main loop.
DEV u32 afresh(u32 x) {
  asm volatile("" : "+r"(x));
  return x;
}

// Stops the compiler from moving uses of these registers across this point, such as an asynchronous product.
template <int N> DEV void pin(u32 (&r)[N]) { UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+r"(r[i])::"memory"); }
template <int N> DEV void pin(float (&r)[N]) { UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(r[i])::"memory"); }

DEV int ceil_div(int count, int size) { return (count + size - 1) / size; }

DEV u32 shared_start() {
  extern __shared__ __align__(1024) char shared[];
  return __cvta_generic_to_shared(shared);
}

DEV float2 load_shared_pair(u32 address) {
  float2 x;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(x.x), "=f"(x.y) : "r"(address) : "memory");
  return x;
}

// The low bytes of four words.
DEV u32 pack_bytes(u32 a, u32 b, u32 c, u32 d) {
  return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410);
}
