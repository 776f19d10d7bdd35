// The shared-memory ring buffer that passes tiles from producer warps to consumer warps. This file is compiled
// before tile_product.cu.

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#define BULK (BULK_COPY && __CUDA_ARCH__ >= 900)
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr int CONSUMERS = BLOCK_ROWS * BLOCK_COLS / (WARP_ROWS * WARP_COLS);
constexpr u32 TILE_BYTES = TILE * HEIGHT * (FP64_STEPS ? 8 : 2);
constexpr u32 SLOTS = 32, ALL_LANES = ~0u;

// A stage is DEPTH outer products, each with the offsets of 8 tiles of A and 8 of B. One without products ends a list.
struct __align__(16) Slot {
    u32 offsets[DEPTH][16];
    u64 products[2], filled, emptied;
};

struct Control {  // stored after the ring buffer
    Slot slots[SLOTS];
    u32 starts[PRODUCERS][2 * SLOTS];  // each producer's copy of the stages' positions
};

constexpr u32 RING_BYTES = (SHARED_BYTES - sizeof(Control)) / 128 * 128;

extern __shared__ __align__(128) char shared[];

INLINE u32 to_shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }
INLINE u32 get_low_mask(int bit) { return (1u << bit) - 1; }
INLINE u32 count_lower_bits(u64 mask, int bit) { return __popcll(mask & ~(~0ull << bit)); }
INLINE Control& get_control() { return *(Control*)(shared + RING_BYTES); }
INLINE Slot& get_slot(u32 stage_index) { return get_control().slots[stage_index % SLOTS]; }

INLINE void arrive_at_barrier(u64& barrier) {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }"
                 ::"r"(to_shared_address(&barrier)) : "memory");
}

INLINE void wait_for_barrier(u64& barrier, u32 stage_index) {
    u32 is_done;
    do {
        asm volatile(
#if __CUDA_ARCH__ >= 900
            "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
#else
            "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
#endif
            : "=r"(is_done) : "r"(to_shared_address(&barrier)), "r"(stage_index / SLOTS & 1) : "memory");
    } while (!is_done);
}

INLINE void initialize_ring() {
    if (threadIdx.x < SLOTS) {
        const u32 filled = to_shared_address(&get_slot(threadIdx.x).filled);
        const u32 emptied = to_shared_address(&get_slot(threadIdx.x).emptied);
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(filled), "r"(BULK ? 1 : 33) : "memory");
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(emptied), "r"(CONSUMERS) : "memory");
        UNROLL for (int i = 0; i < PRODUCERS; ++i) get_control().starts[i][SLOTS + threadIdx.x] = 1u << 31;
#if BULK
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    }
    __syncthreads();
}

struct __align__(16) OuterProduct {  // see `Schedule`
    u64 products;
    u32 right, left_and_k;
};

struct Operand {  // in one format; see `Packed`
    const u64* masks;
    const u32* offsets;  // with a stride of 2
    const char *tiles, *remainders;
};

// Return the mask of the rows that have products, and 8 bits higher that of the columns.
INLINE u32 get_operand_tiles(u64 products) {
    const auto get_rows = [](u32 x) { return ((((x & 0x7F7F7F7F) + 0x7F7F7F7F | x) & 0x80808080) * 0x204081) >> 28; };
    u32 cols = (u32)products | (u32)(products >> 32);
    cols |= cols >> 16;
    return get_rows(products) | get_rows(products >> 32) << 4 | (cols | cols << 8) & 0xFF00;
}

// Producers fill stages round-robin, but each computes the positions of all stages. A position counts the tiles
// of all earlier stages. The ring has one tile beyond its capacity, so that a remainder always follows its tile.
struct Producer {
    static constexpr u32 CAPACITY = RING_BYTES / TILE_BYTES - !FP64_STEPS;
    const u32 producer_index, lane;
    u32 stage_count = 0, position = 0;

    INLINE u32& get_start(u32 stage_index) { return get_control().starts[producer_index][stage_index % (2 * SLOTS)]; }

    // Wait until the stage's slot is free, and the ring up to the position `end`.
    INLINE Slot& acquire_stage(u32 stage_index, u32 end) {
        // Stages are emptied in order. The spare slots keep a barrier within one phase of the awaited one.
        const u32 free_mask = __ballot_sync(ALL_LANES, end - get_start(stage_index - 1 - lane) <= CAPACITY);
        const u32 blocking_stage = stage_index - 1 - min(__popc(free_mask), SLOTS - PRODUCERS);
        wait_for_barrier(get_slot(blocking_stage).emptied, blocking_stage);
        __syncwarp();
        return get_slot(stage_index);
    }

    // Publish the slot's fields. It is filled when `bytes` have been copied and `commit_stage` is called.
    INLINE void publish_stage(Slot& slot, u32 bytes) {
        __syncwarp();
#if BULK
        if (lane == 0)
            asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                         ::"r"(to_shared_address(&slot.filled)), "r"(bytes) : "memory");
        __syncwarp();
#endif
    }

    // Each lane with `is_needed` requests the tile `index` of `a_tiles`, or of `b_tiles` if bit 3 of the lane is set.
    INLINE void copy_tiles(Slot& slot, bool is_needed, const char* a_tiles, const char* b_tiles, u32 index, u32 offset) {
        const u32 target = to_shared_address(shared) + offset;
#if BULK
        if (is_needed)
            asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                         ::"r"(target), "l"((lane & 8 ? b_tiles : a_tiles) + (u64)index * TILE_BYTES), "r"(TILE_BYTES),
                           "r"(to_shared_address(&slot.filled)) : "memory");
#else
        const u32 first_byte = 16 * (lane % 8);
        UNROLL for (int first = 0; first < 16 * DEPTH; first += 4) {  // 8 lanes copy a tile
            const u32 tile = __shfl_sync(ALL_LANES, is_needed ? index : ~0u, first + lane / 8);
            const u32 destination = __shfl_sync(ALL_LANES, target, first + lane / 8) + first_byte;
            const char* source = (first & 8 ? b_tiles : a_tiles) + (u64)tile * TILE_BYTES + first_byte;
            if (tile != ~0u)
                _Pragma("unroll 9") for (int byte = 0; byte < TILE_BYTES; byte += 128)
                    if (byte + 128 <= TILE_BYTES || first_byte + byte < TILE_BYTES)
                        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                                     ::"r"(destination + byte), "l"(source + byte) : "memory");
        }
#endif
    }

    INLINE void commit_stage(Slot& slot) {
#if !BULK
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(to_shared_address(&slot.filled)) : "memory");
        if (lane == 0) arrive_at_barrier(slot.filled);
#endif
    }

    // Each lane reads one outer product of `list`. Then, stage by stage, each requests one tile in PARTS parts.
    template <int PARTS>
    INLINE void produce_stages(const OuterProduct* list, u32 length, u64 block_mask, Operand a, Operand b) {
        OuterProduct next = lane < length ? list[lane] : OuterProduct{};
        for (u32 first = 0; first < length; first += 32) {
            const u64 products = next.products & block_mask;
            const u32 left = next.left_and_k / 8, k = next.left_and_k % 8, right = next.right;
            const u64 a_mask = a.masks[left], b_mask = b.masks[right];
            const u32 a_first = a.offsets[2 * left], b_first = b.offsets[2 * right] + count_lower_bits(b_mask, 8 * k);
            next = first + 32 + lane < length ? list[first + 32 + lane] : OuterProduct{};
            const u32 tiles = get_operand_tiles(products), size = PARTS * __popc(tiles);
            const u32 fields = tiles | k << 16 | (u32)(b_mask >> 8 * k) << 24;

            u32 end = size;
            UNROLL for (int step = 1; step < 32; step *= 2) {
                const u32 lower_sum = __shfl_up_sync(ALL_LANES, end, step);
                if (lane >= step) end += lower_sum;
            }
            end += position, position = __shfl_sync(ALL_LANES, end, 31);
            u32 owners = __ballot_sync(ALL_LANES, tiles);  // the first lane of each stage
            if (DEPTH == 2) owners = (owners | owners >> 1) & 0x55555555;
            const u32 lane_stage = stage_count + __popc(owners & get_low_mask(lane));
            if (owners >> lane & 1) get_start(lane_stage) = end - size;
            __syncwarp();
            u32 pending = __ballot_sync(ALL_LANES, owners >> lane & 1 && lane_stage % PRODUCERS == producer_index);

            for (; pending; pending &= pending - 1) {
                const u32 owner = __ffs(pending) - 1, stage_index = stage_count + __popc(owners & get_low_mask(owner));
                const u32 source = owner + lane / 16 % DEPTH, tile = lane % 16;
                const u32 source_fields = __shfl_sync(ALL_LANES, fields, source);
                const u32 a_index = __shfl_sync(ALL_LANES, a_first, source)
                    + count_lower_bits(__shfl_sync(ALL_LANES, a_mask, source), 8 * (lane % 8) + (source_fields >> 16 & 7));
                const u32 b_index = __shfl_sync(ALL_LANES, b_first, source)
                    + __popc(source_fields >> 24 & get_low_mask(lane % 8));
                const u32 index = lane & 8 ? b_index : a_index;
                const u32 tile_position = __shfl_sync(ALL_LANES, end, source) - PARTS * __popc((source_fields & 0xFFFF) >> tile);
                const u32 offset = tile_position % CAPACITY * TILE_BYTES;
                const u32 stage_end = __shfl_sync(ALL_LANES, end, owner + DEPTH - 1);
                const bool is_needed = lane < 16 * DEPTH && source_fields >> tile & 1;

                Slot& slot = acquire_stage(stage_index, stage_end);
                if (lane < 16 * DEPTH) slot.offsets[lane / 16][tile] = offset;
                if (lane - owner < DEPTH) slot.products[lane - owner] = products;
                publish_stage(slot, (stage_end - get_start(stage_index)) * TILE_BYTES);
                copy_tiles(slot, is_needed, a.tiles, b.tiles, index, offset);
                if (PARTS == 2) copy_tiles(slot, is_needed, a.remainders, b.remainders, index, offset + TILE_BYTES);
                commit_stage(slot);
            }
            stage_count += __popc(owners);
            __syncwarp();
        }
        if (lane == 0) get_start(stage_count) = position;
        __syncwarp();
        if (stage_count % PRODUCERS == producer_index) {
            Slot& slot = acquire_stage(stage_count, position);
            if (lane < DEPTH) slot.products[lane] = 0;
            publish_stage(slot, 0), commit_stage(slot);
        }
        ++stage_count;
    }
};

// A warp's part of an outer product. Bit 8 i + j of `products` represents the tiles at `a[i]` and `b[j]`.
struct WarpProduct {
    u32 products;
    alignas(4 * WARP_ROWS) u32 a[WARP_ROWS];
    alignas(4 * WARP_COLS) u32 b[WARP_COLS];
};

template <int COUNT>
INLINE void load_offsets(u32 (&target)[COUNT], const u32* source) {
    if constexpr (COUNT == 4) *(uint4*)target = *(const uint4*)source;
    else if constexpr (COUNT == 2) *(uint2*)target = *(const uint2*)source;
    else target[0] = source[0];
}

INLINE constexpr u64 get_rectangle_mask(int rows, int cols) {
    return (0x0101010101010101ull >> 8 * (8 - rows)) * ((1 << cols) - 1);
}

// Call `multiply` on each outer product of a list that has products for the warp whose first tile is (row, col).
template <class Function>
INLINE void consume_stages(u32& stage_index, u32 row, u32 col, Function multiply) {
    for (;;) {
        Slot& slot = get_slot(stage_index);
        wait_for_barrier(slot.filled, stage_index++);
        u64 any_products = 0;
        UNROLL for (int depth = 0; depth < DEPTH; ++depth) {
            const u64 products = slot.products[depth];
            WarpProduct part{(u32)(products >> (8 * row + col)) & (u32)get_rectangle_mask(WARP_ROWS, WARP_COLS)};
            load_offsets(part.a, slot.offsets[depth] + row), load_offsets(part.b, slot.offsets[depth] + 8 + col);
            if (part.products) multiply(part);
            any_products |= products;
        }
        __syncwarp();
        if (threadIdx.x % 32 == 0) arrive_at_barrier(slot.emptied);
        if (!any_products) return;
    }
}
