// Types and instructions that every card from Ampere on has. NVRTC brings no standard headers.
// config.py defines the macros that each program is compiled with.
#pragma once

static_assert(HEAD_DIM == 64 || HEAD_DIM == 128, "HEAD_DIM must be 64 or 128");

#define DEV __device__ __forceinline__
#define UNROLL _Pragma("unroll")
// An entry point, with its threads and optionally the CTAs that must fit on a multiprocessor.
#define KERNEL(...) extern "C" __global__ __launch_bounds__(__VA_ARGS__)
// The type of Q, K, V and the output, as PTX spells it.
#if BF16
#define ELEMENT "bf16"
#else
#define ELEMENT "f16"
#endif

typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef long long i64;

constexpr u32 FULL_MASK = ~0u;
constexpr float LOG2_E = 1.4426950409f;
constexpr float HUGE_FLOAT = 3e38f;
#define MINUS_INFINITY __uint_as_float(0xFF800000)

DEV int ceil_div(int count, int size) { return (count + size - 1) / size; }

DEV float exp2_fast(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEV float log2_fast(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// fmaxf drops NaN, which would turn a broken input into a plausible output.
DEV float max_or_nan(float a, float b) {
  float y;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

// A butterfly reduction over the lanes whose numbers differ only in the bits from FIRST up to, but not including, END.
// <1, 4> reduces over a quad, and <1, 32> over the warp.
template <int FIRST, int END, typename T, typename Op>
DEV T warp_reduce(T x, Op op) {
  UNROLL
  for (int bit = FIRST; bit < END; bit *= 2)
    x = op(x, __shfl_xor_sync(FULL_MASK, x, bit));
  return x;
}

struct Sum {
  DEV float operator()(float a, float b) const { return a + b; }
};

struct Min {
  DEV int operator()(int a, int b) const { return min(a, b); }
};

struct Max {
  DEV float operator()(float a, float b) const { return max_or_nan(a, b); }
};

// x, but the compiler cannot tell. It then recomputes what depends on x where that is needed, instead of
// holding it in registers through the main loop.
DEV u32 opaque(u32 x) {
  asm volatile("" : "+r"(x));
  return x;
}

// Stops the compiler from moving uses of these registers across this point, such as an asynchronous MMA.
template <int N>
DEV void fence_operand(u32 (&r)[N]) {
  UNROLL
  for (int i = 0; i < N; i++)
    asm volatile("" : "+r"(r[i])::"memory");
}

template <int N>
DEV void fence_operand(float (&r)[N]) {
  UNROLL
  for (int i = 0; i < N; i++)
    asm volatile("" : "+f"(r[i])::"memory");
}

// The address of dynamic shared memory, in the shared window.
DEV u32 smem_base() {
  extern __shared__ __align__(1024) char smem[];
  return __cvta_generic_to_shared(smem);
}

DEV float2 ld_shared_f32x2(u32 address) {
  float2 x;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(x.x), "=f"(x.y) : "r"(address) : "memory");
  return x;
}

DEV void ld_shared_b32x4(u32* x, u32 address) {
  asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(address)
               : "memory");
}

DEV void st_shared_b32x4(u32 address, const u32* x) {
  asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};"
               :
               : "r"(address), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
               : "memory");
}
