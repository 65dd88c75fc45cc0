// Helper functions for the expressions in instructions.py.

#define IS_NAN(x) ((x) != (x))
#define MIN(a, b) (IS_NAN(b) || (a) < (b) ? (a) : (b))  // ignores a NaN operand
#define MAX(a, b) (IS_NAN(b) || (a) > (b) ? (a) : (b))
#define SATURATE(x) ((x) > 1 ? 1 : (x) > 0 ? (x) : 0)
#define LOW_BITS(count) ((count) >= 64 ? ~0ull : (1ull << (count)) - 1)

INLINE f32 flush_to_zero(f32 x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }

// Rounds `exact` to f32, toward `limit`.
INLINE f32 round_toward(f64 exact, f32 limit) {
    f32 nearest = exact;
    int overshot = limit < exact ? nearest > exact : nearest < exact;
    return overshot ? __builtin_nextafterf(nearest, limit) : nearest;
}

// Returns a + b, rounded to odd, so that a second rounding to f16 equals one rounding of the exact sum.
INLINE f32 add_rounding_to_odd(f32 a, f32 b) {
    union { f32 value; u32 bits; } sum = {a + b};
    f32 rounded_b = sum.value - a;
    f32 error = (a - (sum.value - rounded_b)) + (b - rounded_b);  // Knuth's TwoSum; NaN if the sum is not finite
    u32 is_inexact = (error < 0) | (error > 0);
    sum.bits = (sum.bits - (is_inexact & ((error < 0) != (sum.value < 0)))) | is_inexact;
    return sum.value;
}

// bfe: extracts `length` bits at `start` from the sign-extended `value`.
INLINE u64 extract_bit_field(u64 value, u32 start, u32 length, int is_signed) {
    if (!length) return 0;
    u64 shifted = is_signed ? (u64)((s64)value >> MIN(start, 63)) : start < 64 ? value >> start : 0;
    u64 field = shifted & LOW_BITS(length);
    return is_signed && field >> (MIN(length, 64) - 1) ? field | ~LOW_BITS(length) : field;
}

// bfi
INLINE u64 insert_bit_field(u64 field, u64 value, u32 start, u32 length) {
    if (start >= 64) return value;
    u64 mask = LOW_BITS(length) << start;
    return (value & ~mask) | (field << start & mask);
}

// prmt: each hexadecimal digit of `selector` selects one of eight bytes or, if its top bit is set, that byte's sign.
INLINE u32 permute_bytes(u32 low, u32 high, u32 selector) {
    u32 result = 0;
    for (int n = 0; n < 4; n++) {
        u32 digit = selector >> 4 * n;
        u32 byte = (digit & 4 ? high : low) >> 8 * (digit & 3) & 0xff;
        result |= (digit & 8 ? (byte >> 7) * 0xff : byte) << 8 * n;
    }
    return result;
}

// lop3: any function of three bits, given as its truth table.
INLINE u32 apply_truth_table(u32 a, u32 b, u32 c, u32 table) {
    u32 result = 0;
    for (int row = 0; row < 8; row++)
        if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
}
