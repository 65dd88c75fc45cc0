// The execution state. kernel.py mirrors Instruction and Launch.
#include <setjmp.h>
#include <stddef.h>
#include <stdint.h>

typedef uint8_t u8, b8;
typedef uint16_t u16, b16;
typedef uint32_t u32, b32, pred;
typedef uint64_t u64, b64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef _Float16 f16;
typedef float f32;
typedef double f64;

#define LANES 32
#define ALL_LANES 0xffffffffu
#define EACH_LANE for (int lane = 0; lane < LANES; lane++)
#define EACH_ACTIVE_LANE EACH_LANE if (warp->active >> lane & 1)
#define INLINE static inline __attribute__((always_inline))

// One register of every thread in a warp. Separate low and high words let the compiler vectorize 32-bit work.
typedef struct { u32 low[LANES], high[LANES]; } Register;

typedef struct Warp Warp;
typedef struct Instruction Instruction;

enum Kind { PLAIN, WARP_WIDE, BRANCH, BARRIER, EXIT };

struct Instruction {
    void (*run)(Warp *, const Instruction *);
    s64 offset;  // added to its address; for a branch, the target
    s32 kind;
    s32 guard;  // the predicate register, or -1
    s32 guard_is_negated;
    s32 operands[15];  // registers, in the order of the text; a constant has a register too
};

typedef struct { u64 address, size; } Buffer;

typedef struct {
    const Instruction *instructions;
    const u64 *constants;
    const Buffer *buffers;  // the global memory that the kernel may access
    u8 *parameters;
    u32 constant_count, register_count, buffer_count, parameter_bytes, shared_bytes, local_bytes;
    u32 grid[3], block[3];
    // Written at a fault:
    const char *fault;
    u64 fault_address;
    u32 fault_instruction, fault_thread, fault_block[3];
} Launch;

// The warps that have accessed a byte of shared memory since a barrier.
typedef struct { u32 barrier, readers, writers; } AccessHistory;

typedef struct {
    Launch *launch;
    u8 *shared;
    AccessHistory *history;  // NULL in a block that is not checked for races
    u32 barriers_passed;
    jmp_buf on_fault;
} Block;

struct Warp {
    Register *registers;
    u32 active;  // the lanes that run this instruction
    u32 alive;   // the lanes that have not exited
    u32 index;
    u32 current, next[LANES];  // instruction indices: the running one, and each lane's next
    u8 *local;
    Block *block;
};

__attribute__((noreturn, cold)) static void raise_fault(Warp *warp, int lane, const char *message, u64 address) {
    Launch *launch = warp->block->launch;
    launch->fault = message;
    launch->fault_address = address;
    launch->fault_instruction = warp->current;
    launch->fault_thread = warp->index * LANES + lane;
    longjmp(warp->block->on_fault, 1);
}

#define OPERAND(n) (warp->registers + instruction->operands[n])

// get_T reads a lane as a T, and set_T writes one. A signed T is sign-extended.
#define ACCESSORS(T, Bits)                                                                                     \
    INLINE T get_##T(const Register *from, int lane) {                                                         \
        union { Bits bits; T value; } cast;                                                                    \
        cast.bits = sizeof(T) == 8 ? (u64)from->high[lane] << 32 | from->low[lane] : from->low[lane];          \
        return cast.value;                                                                                     \
    }                                                                                                          \
    INLINE void set_##T(Register *to, int lane, T value) {                                                     \
        union { T value; Bits bits; } cast = {value};                                                          \
        to->low[lane] = cast.bits;                                                                             \
        to->high[lane] = (s64)cast.bits >> 32;                                                                 \
    }
ACCESSORS(u8, u8) ACCESSORS(u16, u16) ACCESSORS(u32, u32) ACCESSORS(u64, u64)
ACCESSORS(b8, u8) ACCESSORS(b16, u16) ACCESSORS(b32, u32) ACCESSORS(b64, u64)
ACCESSORS(s8, s8) ACCESSORS(s16, s16) ACCESSORS(s32, s32) ACCESSORS(s64, s64)
ACCESSORS(f16, u16) ACCESSORS(f32, u32) ACCESSORS(f64, u64) ACCESSORS(pred, u32)

// A register's f16 values as f32: two per lane, the lower half first.
typedef f32 Halves[2 * LANES];

#ifdef __F16C__  // GCC 12 does not vectorize these conversions
typedef s16 f16x8 __attribute__((vector_size(16), aligned(2)));
typedef f32 f32x8 __attribute__((vector_size(32), aligned(4)));
INLINE void widen_halves(Halves to, const Register *from) {
    for (int n = 0; n < 8; n++) ((f32x8 *)to)[n] = __builtin_ia32_vcvtph2ps256(((const f16x8 *)from->low)[n]);
}
INLINE void narrow_halves(Register *to, const Halves from) {
    for (int n = 0; n < 8; n++) ((f16x8 *)to->low)[n] = __builtin_ia32_vcvtps2ph256(((const f32x8 *)from)[n], 0);
}
#else
INLINE void widen_halves(Halves to, const Register *from) {
    for (int n = 0; n < 2 * LANES; n++) to[n] = ((const f16 *)from->low)[n];
}
INLINE void narrow_halves(Register *to, const Halves from) {
    for (int n = 0; n < 2 * LANES; n++) ((f16 *)to->low)[n] = from[n];
}
#endif

// Copies the active lanes of `result`, a temporary: an instruction's destination may also be its source.
INLINE void write_back(const Warp *warp, Register *to, const Register *result, int is_wide) {
    if (warp->active == ALL_LANES) {
        __builtin_memcpy(to, result, is_wide ? sizeof *to : sizeof to->low);
        return;
    }
    EACH_ACTIVE_LANE {
        to->low[lane] = result->low[lane];
        if (is_wide) to->high[lane] = result->high[lane];
    }
}
