// Runs a launch. Blocks run sequentially; within a block, each warp in turn runs up to the next barrier.
#include <stdlib.h>
#include <string.h>

#include "warp.h"

#define POISON 0xff
#define NO_INSTRUCTION 0xffffffffu

// The first registers, as in kernel.py. The constants follow them.
enum { TID = 0, NTID = 3, CTAID = 6, NCTAID = 9, LANEID = 12, FIRST_CONSTANT };

static u32 evaluate_guard(const Warp *warp, const Instruction *instruction) {
    if (instruction->guard < 0) return ALL_LANES;
    u32 lanes = 0;
    EACH_LANE lanes |= (warp->registers[instruction->guard].low[lane] & 1) << lane;
    return instruction->guard_is_negated ? ~lanes : lanes;
}

static void set_next_instruction(Warp *warp, u32 lanes, u32 instruction) {
    EACH_LANE warp->next[lane] = lanes >> lane & 1 ? instruction : warp->next[lane];
}

static u32 find_lowest_instruction(const Warp *warp, u32 lanes) {
    u32 lowest = NO_INSTRUCTION;
    EACH_LANE if (lanes >> lane & 1 && warp->next[lane] < lowest) lowest = warp->next[lane];
    return lowest;
}

static u32 find_lanes_at(const Warp *warp, u32 instruction) {
    u32 lanes = 0;
    EACH_LANE lanes |= (u32)(warp->next[lane] == instruction) << lane;
    return lanes & warp->alive;
}

// Runs a warp until it passes a barrier or exits. After divergence, the lanes at the lowest instruction index
// run first, so that the warp reconverges. Lanes that reach a barrier or a warp-wide instruction wait for the rest.
static void run_warp(Warp *warp) {
    const Instruction *program = warp->block->launch->instructions;
    u32 waiting = 0;
    while (warp->alive) {
        int all_wait = waiting == warp->alive;
        warp->current = find_lowest_instruction(warp, all_wait ? warp->alive : warp->alive & ~waiting);
        u32 group = find_lanes_at(warp, warp->current);
        if (all_wait && group != warp->alive) raise_fault(warp, 0, "a warp waits at different instructions", 0);

        // The group runs in lockstep, up to an instruction that may split or block it.
        const Instruction *instruction = program + warp->current;
        for (;; instruction++, warp->current++) {
            warp->active = group & evaluate_guard(warp, instruction);
            if (instruction->kind != PLAIN && !(instruction->kind == WARP_WIDE && group == warp->alive)) break;
            if (warp->active) instruction->run(warp, instruction);
        }

        if (instruction->kind == BRANCH || instruction->kind == EXIT) {
            waiting &= ~group;
            set_next_instruction(warp, group, warp->current + 1);
            if (instruction->kind == BRANCH) set_next_instruction(warp, warp->active, instruction->offset);
            else warp->alive &= ~warp->active;
        } else if (group != warp->alive) {  // a barrier or a warp-wide instruction, which others have yet to reach
            waiting |= group;
            set_next_instruction(warp, group, warp->current);
        } else {  // a barrier, with the whole warp
            set_next_instruction(warp, group, warp->current + 1);
            return;
        }
    }
}

static void fill_register(Register *to, u64 value) { EACH_LANE set_u64(to, lane, value); }

// Sets the registers that are the same in every block.
static void prepare_warp(Warp *warp, const Launch *launch) {
    memset(warp->registers, POISON, launch->register_count * sizeof(Register));
    for (u32 n = 0; n < launch->constant_count; n++)
        fill_register(warp->registers + FIRST_CONSTANT + n, launch->constants[n]);
    EACH_LANE set_u32(warp->registers + LANEID, lane, lane);
    for (u32 axis = 0, stride = 1; axis < 3; stride *= launch->block[axis++]) {
        EACH_LANE {
            u32 thread = warp->index * LANES + lane;
            set_u32(warp->registers + TID + axis, lane, thread / stride % launch->block[axis]);
        }
        fill_register(warp->registers + NTID + axis, launch->block[axis]);
        fill_register(warp->registers + NCTAID + axis, launch->grid[axis]);
    }
}

static void run_block(Block *block, Warp *warps, u32 threads, const u32 *block_index) {
    Warp *end = warps + (threads + LANES - 1) / LANES;
    memset(block->shared, POISON, block->launch->shared_bytes);
    for (Warp *warp = warps; warp < end; warp++) {
        u32 lanes = threads - warp->index * LANES;
        warp->alive = lanes >= LANES ? ALL_LANES : (1u << lanes) - 1;
        set_next_instruction(warp, ALL_LANES, 0);
        memset(warp->local, POISON, LANES * block->launch->local_bytes);
        for (int axis = 0; axis < 3; axis++) fill_register(warp->registers + CTAID + axis, block_index[axis]);
    }
    for (u32 alive = 1; alive; block->barriers_passed++) {
        alive = 0;
        for (Warp *warp = warps; warp < end; warp++) {
            run_warp(warp);
            alive |= warp->alive;
        }
    }
}

static void run_grid(Block *block, Warp *warps, u32 threads, AccessHistory *history) {
    const u32 *grid = block->launch->grid;
    u32 *block_index = block->launch->fault_block;
    u64 blocks = (u64)grid[0] * grid[1] * grid[2];
    for (u64 index = 0; index < blocks; index++) {
        block_index[0] = index % grid[0];
        block_index[1] = index / grid[0] % grid[1];
        block_index[2] = index / grid[0] / grid[1];
        // Race detection is slow, and all blocks run the same code.
        block->history = index == 0 || index == blocks - 1 ? history : NULL;
        run_block(block, warps, threads, block_index);
    }
}

void run_launch(Launch *launch) {
    u32 threads = launch->block[0] * launch->block[1] * launch->block[2];
    u32 warp_count = (threads + LANES - 1) / LANES;
    Block block = {.launch = launch, .shared = malloc(launch->shared_bytes)};
    AccessHistory *history = calloc(launch->shared_bytes, sizeof(AccessHistory));
    Register *registers = aligned_alloc(sizeof(Register), warp_count * launch->register_count * sizeof(Register));
    u8 *local = malloc(warp_count * LANES * launch->local_bytes);
    Warp warps[LANES];
    for (u32 index = 0; index < warp_count; index++) {
        warps[index] = (Warp){
            .registers = registers + index * launch->register_count,
            .index = index,
            .local = local + index * LANES * launch->local_bytes,
            .block = &block,
        };
        prepare_warp(warps + index, launch);
    }
    if (!setjmp(block.on_fault)) run_grid(&block, warps, threads, history);
    free(block.shared);
    free(history);
    free(registers);
    free(local);
}
