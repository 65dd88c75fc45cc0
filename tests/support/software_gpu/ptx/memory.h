// Every access is checked by `resolve`. Parameter, shared and local memory each have an address window below all host
// allocations, so an address has the same value in its own space and in the generic one.

enum Space { SPACE_generic, SPACE_global, SPACE_param, SPACE_shared, SPACE_local };
#define WINDOW_BYTES (1u << 24)  // a space's window starts at its number times this

// Between two barriers, no warp may read what only another wrote, or change what another has used. Writing the value
// that is already stored is harmless, and Triton does so wherever several warps hold the same element.
static void check_race(Warp *warp, int lane, u32 offset, u32 size, const u8 *written) {
    Block *block = warp->block;
    u32 self = 1u << warp->index;
    for (u32 byte = 0; byte < size; byte++) {
        AccessHistory *history = block->history + offset + byte;
        if (history->barrier != block->barriers_passed) *history = (AccessHistory){block->barriers_passed, 0, 0};
        int is_race;
        if (written) {
            u32 other_users = (history->readers | history->writers) & ~self;
            is_race = other_users && written[byte] != block->shared[offset + byte];
            history->writers |= self;
        } else {
            is_race = history->writers && !(history->writers & self);
            history->readers |= self;
        }
        if (is_race) raise_fault(warp, lane, "shared memory race between warps (missing barrier)", offset + byte);
    }
}

INLINE int is_inside(u64 offset, u64 size, u64 limit) { return offset < limit && size <= limit - offset; }

// Returns the host pointer for `size` bytes at `address`. `written` is a store's data, or NULL for a load.
INLINE void *resolve(Warp *warp, int lane, enum Space space, u64 address, u32 size, const void *written) {
    Launch *launch = warp->block->launch;
    if (space > SPACE_global) address = (u32)address;  // it may come from a 32-bit register
    if (space == SPACE_generic) space = address / WINDOW_BYTES <= SPACE_local ? address / WINDOW_BYTES : SPACE_global;
    if (address % size) raise_fault(warp, lane, "misaligned access", address);

    u64 offset = address - space * WINDOW_BYTES;
    if (space == SPACE_global) {
        for (const Buffer *buffer = launch->buffers; buffer < launch->buffers + launch->buffer_count; buffer++)
            if (is_inside(address - buffer->address, size, buffer->size)) return (void *)address;
    } else if (space == SPACE_shared && is_inside(offset, size, launch->shared_bytes)) {
        if (warp->block->history) check_race(warp, lane, offset, size, written);
        return warp->block->shared + offset;
    } else if (space == SPACE_param && is_inside(offset, size, launch->parameter_bytes)) {
        return launch->parameters + offset;
    } else if (space == SPACE_local && is_inside(offset, size, launch->local_bytes)) {
        return warp->local + lane * launch->local_bytes + offset;
    }
    raise_fault(warp, lane, "access out of bounds", address);
}

#define ADDRESS(operand) (get_u64(OPERAND(operand), lane) + instruction->offset)

#define LOAD(space, T, count)                                                                                  \
    EACH_ACTIVE_LANE {                                                                                         \
        const T *values = resolve(warp, lane, space, ADDRESS(count), count * sizeof(T), NULL);                 \
        for (int n = 0; n < count; n++) set_##T(OPERAND(n), lane, values[n]);                                  \
    }

#define STORE(space, T, count)                                                                                 \
    EACH_ACTIVE_LANE {                                                                                         \
        T values[count];                                                                                       \
        for (int n = 0; n < count; n++) values[n] = get_##T(OPERAND(1 + n), lane);                             \
        __builtin_memcpy(resolve(warp, lane, space, ADDRESS(0), sizeof values, values), values, sizeof values);\
    }

// Only one thread runs at a time, so any update is atomic. It counts as a read, since two of them do not race.
#define ATOMIC(space, T, returns, update)                                                                      \
    EACH_ACTIVE_LANE {                                                                                         \
        T *target = resolve(warp, lane, space, ADDRESS(returns), sizeof(T), NULL);                             \
        T a = *target, b = get_##T(OPERAND(returns + 1), lane), c = get_##T(OPERAND(returns + 2), lane);       \
        *target = update;                                                                                      \
        if (returns) set_##T(OPERAND(0), lane, a);                                                             \
    }
