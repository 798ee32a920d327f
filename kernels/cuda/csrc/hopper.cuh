// Thin wrappers of Hopper's barriers, bulk copies and warpgroup products. Addresses are shared-memory offsets.
#pragma once
#include "tile.cuh"

DEV void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}
DEV void barrier_arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }
DEV void barrier_wait(u32 barrier, u32 phase) {
  asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}"
               ::"r"(barrier), "r"(phase) : "memory");
}
DEV void publish_to_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEV void bulk_load(u32 target, const char* source, int bytes, u32 barrier) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(target), "l"(source), "r"(bytes), "r"(barrier) : "memory");
}
DEV void prefetch(const char* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

template <int REGISTERS> DEV void release_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }
template <int REGISTERS> DEV void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

DEV void products_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void products_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
DEV void products_wait() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// A matrix stored as cores (tile.cuh), from column 32 x step on.
DEV u64 operand(u32 address, int row_bytes, int step) {
  return (u64)(8 * row_bytes / 16) << 32 | (address / 16 + step * 2 * CORE_BYTES / 16 + (CORE_BYTES / 16 << 16));
}

// Operand lists. The accumulators come first, so the inputs' numbers depend on how many there are.
#define REGS2(c, r, i) c(r[i]), c(r[i + 1])
#define REGS4(c, r, i) REGS2(c, r, i), REGS2(c, r, i + 2)
#define REGS16(c, r, i) REGS4(c, r, i), REGS4(c, r, i + 4), REGS4(c, r, i + 8), REGS4(c, r, i + 12)
#define REGS32(c, r, i) REGS16(c, r, i), REGS16(c, r, i + 16)
#define REGS64(c, r) REGS32(c, r, 0), REGS32(c, r, 32)
#define TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define THIRTY TEN() TEN(1) TEN(2)
#define SIXTY THIRTY TEN(3) TEN(4) TEN(5)
#define ISSUE(add, instruction) "{.reg .pred p; setp.ne.b32 p, " #add ", 0; wgmma.mma_async.sync.aligned." instruction ";}"

#if TILE_KEYS == 128
#define QK_PRODUCT "m64n128k32.s32.s8.s8 {" SIXTY "%60,%61,%62,%63}, {%64,%65,%66,%67}, %68, p"
#define QK_SCORES(access, r) REGS64(access "r", r)
#else
#define QK_PRODUCT "m64n64k32.s32.s8.s8 {" THIRTY "%30,%31}, {%32,%33,%34,%35}, %36, p"
#define QK_SCORES(access, r) REGS32(access "r", r, 0)
#endif
#if PV == INT8 && HEAD_DIM == 128
#define PV_PRODUCT "m64n128k32.s32.u8.s8 {" SIXTY "%60,%61,%62,%63}, {%64,%65,%66,%67}, %68, p"
#define PV_SUMS(access, r) REGS64(access "r", r)
#elif PV == INT8
#define PV_PRODUCT "m64n64k32.s32.u8.s8 {" THIRTY "%30,%31}, {%32,%33,%34,%35}, %36, p"
#define PV_SUMS(access, r) REGS32(access "r", r, 0)
#elif PV == FP8 && HEAD_DIM == 128
#define PV_PRODUCT "m64n136k32.f32.e4m3.e4m3 {" SIXTY "%60,%61,%62,%63,%64,%65,%66,%67}, {%68,%69,%70,%71}, %72, p, 1, 1"
#define PV_SUMS(access, r) REGS64(access "f", r), REGS4(access "f", r, 64)
#elif PV == FP8
#define PV_PRODUCT "m64n72k32.f32.e4m3.e4m3 {" THIRTY "%30,%31,%32,%33,%34,%35}, {%36,%37,%38,%39}, %40, p, 1, 1"
#define PV_SUMS(access, r) REGS32(access "f", r, 0), REGS4(access "f", r, 32)
#elif PV == FP8_HALF && HEAD_DIM == 128
#define PV_PRODUCT "m64n136k32.f16.e4m3.e4m3 {" THIRTY "%30,%31,%32,%33}, {%34,%35,%36,%37}, %38, p, 1, 1"
#define PV_SUMS(access, r) REGS32(access "r", r, 0), REGS2(access "r", r, 32)
#elif PV == FP8_HALF
#define PV_PRODUCT "m64n72k32.f16.e4m3.e4m3 {" TEN() "%10,%11,%12,%13,%14,%15,%16,%17}, {%18,%19,%20,%21}, %22, p, 1, 1"
#define PV_SUMS(access, r) REGS16(access "r", r, 0), REGS2(access "r", r, 16)
#endif

// Starts scores = queries x keys of the tile at `tile`.
DEV void start_qk(Scores& scores, u32 (&queries)[HEAD_DIM / 8], u32 tile) {
  pin(queries);
  products_begin();
  asm volatile(ISSUE(0, QK_PRODUCT) : QK_SCORES("=", scores) : REGS4("r", queries, 0), "l"(operand(tile, HEAD_DIM, 0)));
  UNROLL for (int step = 1; step < HEAD_DIM / 32; step++)
    asm volatile(ISSUE(1, QK_PRODUCT) : QK_SCORES("+", scores) : REGS4("r", queries, 4 * step), "l"(operand(tile, HEAD_DIM, step)));
  products_commit();
}

// Starts sums = weights x (values and counts) of the tile at `tile`.
DEV void start_pv(TileSums& sums, Weights& weights, u32 tile) {
  pin(weights);
  products_begin();
  asm volatile(ISSUE(0, PV_PRODUCT) : PV_SUMS("=", sums) : REGS4("r", weights, 0), "l"(operand(tile + TILE_V, TILE_KEYS, 0)));
  UNROLL for (int step = 1; step < TILE_KEYS / 32; step++)
    asm volatile(ISSUE(1, PV_PRODUCT) : PV_SUMS("+", sums) : REGS4("r", weights, 4 * step), "l"(operand(tile + TILE_V, TILE_KEYS, step)));
  products_commit();
}
