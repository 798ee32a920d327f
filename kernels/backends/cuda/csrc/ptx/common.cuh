// Types and instructions that every card has. NVRTC brings no standard headers.
// config.py defines the macros that each program is compiled with. With TURING, the wrappers in ptx/ keep to sm75's
// instructions whatever the target, so that a later card can test them.
#pragma once

static_assert(HEAD_DIM == 64 || HEAD_DIM == 128 || HEAD_DIM == 256, "HEAD_DIM must be 64, 128 or 256");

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

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef long long i64;

constexpr u32 FULL_MASK = ~0u;
constexpr float LOG2_E = 1.4426950409f;
constexpr float HUGE_FLOAT = 3e38f;
#define MINUS_INFINITY __uint_as_float(0xFF800000)

// Every kernel starts with this. On Hopper it is launched while the one before it ends (jit/driver.py).
DEV void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ == 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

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

DEV float pow_fast(float x, float exponent) { return exp2_fast(log2_fast(x) * exponent); }

// fmaxf drops NaN, which would turn a broken input into a plausible output.
DEV float max_or_nan(float a, float b) {
#if TURING
  return a > b || a != a ? a : b;
#else
  float y;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
#endif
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

// Reductions of integers over the whole warp.
#if TURING
#define REDUX(name, x, formula) warp_reduce<1, 32>(x, [](T a, T b) { return formula; })
#else
#define REDUX(name, x, formula) __reduce_##name##_sync(FULL_MASK, x)
#endif

template <typename T>
DEV T redux_sum(T x) {
  return REDUX(add, x, a + b);
}

template <typename T>
DEV T redux_min(T x) {
  return REDUX(min, x, min(a, b));
}

template <typename T>
DEV T redux_max(T x) {
  return REDUX(max, x, max(a, b));
}

// The shuffle tells the compiler that a warp never diverges on this.
DEV int warp_index() { return __shfl_sync(FULL_MASK, threadIdx.x / 32, 0); }

// Sums x over the same lanes, with fewer shuffles: each of them is left with its own part of the sums, at the start
// of x. The parts are in the order of the lanes.
template <int FIRST, int END, int N>
DEV void warp_reduce_scatter(float (&x)[N]) {
  UNROLL
  for (int bit = END / 2; bit >= FIRST; bit /= 2) {
    const int half = N * bit / END;
    const bool upper = threadIdx.x & bit;
    UNROLL
    for (int i = 0; i < N / 2; i++) {
      if (i < half) x[i] = (upper ? x[i + half] : x[i]) + __shfl_xor_sync(FULL_MASK, upper ? x[i] : x[i + half], bit);
    }
  }
}

// The sum of x over the lanes before this one.
template <typename T>
DEV T warp_exclusive_sum(T x) {
  T inclusive = x;
  UNROLL
  for (int step = 1; step < 32; step *= 2) {
    const T earlier = __shfl_up_sync(FULL_MASK, inclusive, step);
    if (threadIdx.x % 32 >= step) inclusive += earlier;
  }
  return inclusive - x;
}

// How many of a ballot's lanes come before this one.
DEV int lanes_before(u32 ballot) { return __popc(ballot & ((1u << threadIdx.x % 32) - 1)); }

// Unsigned integers that sort as the floats do.
DEV u32 to_radix_key(float x) {
  const u32 bits = __float_as_uint(x + 0.f);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

// Searches a bit at a time for a threshold that exactly `wanted` keys reach. Where keys tie, it finds the highest
// that at least as many reach. `count_at_least` counts the whole warp's keys.
template <typename Count>
DEV u32 radix_select(int wanted, u32 top_bit, Count count_at_least) {
  u32 threshold = 0;
  _Pragma("unroll 1")
  for (u32 bit = top_bit; bit; bit /= 2) {
    const int count = count_at_least(threshold | bit);
    if (count >= wanted) threshold |= bit;
    if (count == wanted) break;
  }
  return threshold;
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

// Dynamic shared memory, from this many bytes on.
template <typename T>
DEV T* dynamic_smem(u32 offset = 0) {
  extern __shared__ __align__(1024) char smem[];
  return (T*)(smem + offset);
}

// Addresses in the shared window.
DEV u32 smem_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
DEV u32 smem_base() { return smem_address(dynamic_smem<char>()); }

// Unlike __syncthreads, it may be for some of the threads, and be reached from different places in the code.
template <int THREADS>
DEV void named_barrier_sync(int barrier = 1) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

DEV u32 ld_shared_b32(u32 address) {
  u32 x;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(x) : "r"(address) : "memory");
  return x;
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
