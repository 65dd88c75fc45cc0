// The instructions in which a warp's threads exchange values, with the layouts of the PTX ISA.

enum Shuffle { SHUFFLE_up, SHUFFLE_down, SHUFFLE_bfly, SHUFFLE_idx };

// shfl.sync d[|p], a, b, c, members. `c` holds the last lane that may be read, and the mask that splits the warp.
INLINE void shuffle(Warp *warp, const Instruction *instruction, enum Shuffle mode, int has_predicate) {
    Register result, in_range;
    const Register *values = OPERAND(1 + has_predicate);
    EACH_ACTIVE_LANE {
        int b = get_u32(OPERAND(2 + has_predicate), lane) % LANES;
        int c = get_u32(OPERAND(3 + has_predicate), lane);
        int segment_mask = (c >> 8) % LANES;
        int first = lane & segment_mask;
        int limit = first | (c % LANES & ~segment_mask);
        int source = mode == SHUFFLE_up     ? lane - b
                     : mode == SHUFFLE_down ? lane + b
                     : mode == SHUFFLE_bfly ? lane ^ b
                                            : first | (b & ~segment_mask);
        in_range.low[lane] = mode == SHUFFLE_up ? source >= limit : source <= limit;
        if (!in_range.low[lane]) source = lane;
        result.low[lane] = warp->active >> source & 1 ? values->low[source] : ~0u;  // undefined, so poisoned
    }
    write_back(warp, OPERAND(0), &result, 0);
    if (has_predicate) write_back(warp, OPERAND(1), &in_range, 0);
}

INLINE void require_full_warp(Warp *warp) {
    if (warp->active != ALL_LANES) raise_fault(warp, 0, "matrix instruction in a partial warp", 0);
}

// A fragment is an 8x8 matrix of 16-bit values in one register. Each lane has two adjacent values of a row, so the
// register's 64 values are the matrix in row-major order.

// ldmatrix {d...}, [address]. Lanes 8m to 8m + 7 give the addresses of the rows of matrix m.
INLINE void load_matrices(Warp *warp, const Instruction *instruction, int count, int transposed) {
    require_full_warp(warp);
    const u16 *rows[LANES];
    for (int lane = 0; lane < 8 * count; lane++)
        rows[lane] = resolve(warp, lane, SPACE_shared, ADDRESS(count), 16, NULL);
    for (int matrix = 0; matrix < count; matrix++) {
        u16 *fragment = (u16 *)OPERAND(matrix)->low;
        for (int row = 0; row < 8; row++)
            for (int column = 0; column < 8; column++)
                fragment[transposed ? column * 8 + row : row * 8 + column] = rows[matrix * 8 + row][column];
    }
}

// mma {d0..d3}, {a...}, {b...}, {c0..c3}: D[16][8] = A[16][depth] B[depth][8] + C, from f16 into f32.
// A's fragments are in column-major order, and B's are transposed. In C and D, a lane has its elements of
// two fragments, upper then lower, with a register for each value.
INLINE void multiply_matrices(Warp *warp, const Instruction *instruction, int depth) {
    require_full_warp(warp);
    const int steps = depth / 8, first_a = 4, first_b = first_a + 2 * steps, first_c = first_b + steps;
    f32 sums[16 * 8];
    for (int n = 0; n < 4; n++) EACH_LANE sums[n / 2 * 64 + lane * 2 + n % 2] = get_f32(OPERAND(first_c + n), lane);
    for (int step = 0; step < steps; step++) {
        f32 a[16 * 8], transposed_b[8 * 8], b[8][8];
        for (int n = 0; n < 2; n++) widen_halves(a + 64 * n, OPERAND(first_a + 2 * step + n));
        widen_halves(transposed_b, OPERAND(first_b + step));
        for (int k = 0; k < 8; k++)
            for (int column = 0; column < 8; column++) b[k][column] = transposed_b[column * 8 + k];
        for (int k = 0; k < 8; k++)
            for (int row = 0; row < 16; row++)
                for (int column = 0; column < 8; column++) sums[row * 8 + column] += a[row * 8 + k] * b[k][column];
    }
    for (int n = 0; n < 4; n++) EACH_LANE set_f32(OPERAND(n), lane, sums[n / 2 * 64 + lane * 2 + n % 2]);
}
