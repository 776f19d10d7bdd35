// A thread block computes BLOCK_ROWS x BLOCK_COLS tiles of a supertile of C in registers.
//
// Its last warps iterate over the schedule and copy the tiles that are needed into a ring in shared memory; the other
// warps multiply them on the tensor cores. With FP64_STEPS 0 the kernel does the products in float16, and then
// those in split float16, whose operands have a second float16 for the remainder. Otherwise it does those in
// float64. `generate_source` in gpu.py defines the constants.

constexpr int CORES = TILE / 8;  // a tile is CORES x CORES cores of 8 x 8

// A lane has entries (lane / 4, 2 (lane % 4)) and the next of each core.
template <class Real>
using Sums = Real[WARP_ROWS][WARP_COLS][CORES][CORES][2];

// The instructions take two cores, one above the other. With an odd number of cores, float64 computes the last
// row of them transposed, in pairs too; the fragments of A and of B transposed are alike.
INLINE constexpr bool is_transposed(int row, int col) {
    return FP64_STEPS && CORES % 2 && row == CORES - 1 && col < CORES - 1;
}

struct Fp64Step {  // 4 inner indices
    INLINE void operator()(double (&c)[2], double a, double b) const {
        asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+d"(c[0]), "+d"(c[1]) : "d"(a), "d"(b));
    }
    INLINE void operator()(double (&upper)[2], double (&lower)[2], double a_upper, double a_lower, double b) const {
#if __CUDA_ARCH__ >= 900
        asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+d"(upper[0]), "+d"(upper[1]), "+d"(lower[0]), "+d"(lower[1]) : "d"(a_upper), "d"(a_lower), "d"(b));
#else
        (*this)(upper, a_upper, b), (*this)(lower, a_lower, b);
#endif
    }
};

INLINE void multiply_fp64_cores(double (&c)[CORES][CORES][2], const double (&a)[CORES], const double (&b)[CORES]) {
    constexpr int LAST = CORES - 1;
    constexpr Fp64Step step;
    UNROLL for (int row = 0; row < LAST; row += 2)
        UNROLL for (int col = 0; col < CORES; ++col) step(c[row][col], c[row + 1][col], a[row], a[row + 1], b[col]);
    if (CORES % 2) {
        UNROLL for (int col = 0; col < LAST; col += 2) step(c[LAST][col], c[LAST][col + 1], b[col], b[col + 1], a[LAST]);
        step(c[LAST][LAST], a[LAST], b[LAST]);
    }
}

INLINE constexpr bool has_tile(u32 products, int i, int j) { return products & 1u << (8 * i + j); }
INLINE constexpr bool has_row(u32 products, int i) { return products & 0xFFu << 8 * i; }
INLINE constexpr bool has_col(u32 products, int j) { return products & 0x01010101u << j; }

// A float16 tile is panels of 8 columns and HEIGHT rows. The rows of A beyond those contribute only to the padding
// of C. For the rows of B, which are multiplied by zeros, the last one substitutes.
constexpr int PANEL_BYTES = 16 * HEIGHT;

struct LeftFragment {  // two rows of cores
    u32 core[CORES][2];
};

struct RightFragment {  // a tile, by columns of cores
    u32 core[CORES][CORES];
};

#define LOAD_CORES(transpose, address, x, y, z, w)                                                     \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" transpose ".shared.b16 {%0, %1, %2, %3}, [%4];"        \
                 : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "r"(address))
#define LOAD_TWO_CORES(transpose, address, x, y) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" transpose ".shared.b16 {%0, %1}, [%2];" : "=r"(x), "=r"(y) : "r"(address))

// `upper` and `lower` are the offsets of the two rows of cores.
INLINE void load_fragment(LeftFragment& a, u32 upper, u32 lower) {
    const u32 lane = threadIdx.x % 32, lane_address = to_shared_address(shared) + lane % 16 * 16 + lane / 16 * PANEL_BYTES;
    const u32 address = lane_address + (lane & 8 ? lower - 128 : upper);
    UNROLL for (int k = 0; k + 1 < CORES; k += 2)
        LOAD_CORES("", address + k * PANEL_BYTES, a.core[k][0], a.core[k][1], a.core[k + 1][0], a.core[k + 1][1]);
    if (CORES % 2) LOAD_TWO_CORES("", address + (CORES - 1) * PANEL_BYTES, a.core[CORES - 1][0], a.core[CORES - 1][1]);
}

INLINE void load_fragment(RightFragment& b, u32 tile) {
    constexpr int LAST = CORES - 1;
    const u32 lane = threadIdx.x % 32;
    const auto locate = [&](u32 row, u32 panel) {
        return tile + (to_shared_address(shared) + 16 * min(row, HEIGHT - 1) + panel * PANEL_BYTES);
    };
    UNROLL for (int k = 0; k < LAST; k += 2) {
        const u32 address = locate(8 * k + lane % 16, lane / 16);
        UNROLL for (int j = 0; j < LAST; j += 2)
            LOAD_CORES(".trans", address + j * PANEL_BYTES, b.core[j][k], b.core[j][k + 1], b.core[j + 1][k], b.core[j + 1][k + 1]);
        if (CORES % 2) LOAD_TWO_CORES(".trans", address + LAST * PANEL_BYTES, b.core[LAST][k], b.core[LAST][k + 1]);
    }
    if (CORES % 2) {
        const u32 address = locate(8 * LAST + lane % 8, lane / 8 % 2);
        LOAD_TWO_CORES(".trans", address, b.core[0][LAST], b.core[1][LAST]);
        asm volatile("ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%0}, [%1];"
                     : "=r"(b.core[LAST][LAST]) : "r"(address + LAST * PANEL_BYTES));
    }
}

INLINE void multiply_fragments(float (&upper)[CORES][2], float (&lower)[CORES][2], const LeftFragment& a, const RightFragment& b) {
    UNROLL for (int k = 0; k + 1 < CORES; k += 2)
        UNROLL for (int j = 0; j < CORES; ++j)
            asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                : "+f"(upper[j][0]), "+f"(upper[j][1]), "+f"(lower[j][0]), "+f"(lower[j][1])
                : "r"(a.core[k][0]), "r"(a.core[k][1]), "r"(a.core[k + 1][0]), "r"(a.core[k + 1][1]),
                  "r"(b.core[j][k]), "r"(b.core[j][k + 1]));
    UNROLL for (int j = 0; j < CORES % 2 * CORES; ++j)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(upper[j][0]), "+f"(upper[j][1]), "+f"(lower[j][0]), "+f"(lower[j][1])
            : "r"(a.core[CORES - 1][0]), "r"(a.core[CORES - 1][1]), "r"(b.core[j][CORES - 1]));
}

// Loading all of a warp's tiles of B first hides their latency, if there are registers for them.
constexpr int ALL_REGISTERS = CORES * CORES * (2 * WARP_ROWS * WARP_COLS + WARP_ROWS + WARP_COLS);
constexpr int LOADED_COLS = ALL_REGISTERS + 24 <= CONSUMER_REGISTERS ? WARP_COLS : 1;

struct Fragments {  // with an odd number of cores, one of `left` spans two tiles
    LeftFragment left[WARP_ROWS * CORES / 2];
    RightFragment right[LOADED_COLS];
};

INLINE void multiply_column(Sums<float>& sums, const Fragments& fragments, const RightFragment& right, int j, u32 column) {
    UNROLL for (int row = 0; row + 1 < WARP_ROWS * CORES; row += 2) {
        const int upper = row / CORES, lower = (row + 1) / CORES;
        const bool has_upper = has_tile(column, upper, 0), has_lower = has_tile(column, lower, 0);
        if (!(has_upper | has_lower)) continue;
        LeftFragment left = fragments.left[row / 2];
        UNROLL for (int k = 0; k < CORES * (lower - upper); ++k)
            left.core[k][0] = has_upper ? left.core[k][0] : 0, left.core[k][1] = has_lower ? left.core[k][1] : 0;
        multiply_fragments(sums[upper][j][row % CORES], sums[lower][j][(row + 1) % CORES], left, right);
    }
}

INLINE void multiply_fp16_tiles(Sums<float>& sums, Fragments& fragments, const WarpProduct& part) {
    const u32 products = part.products;
    UNROLL for (int row = 0; row + 1 < WARP_ROWS * CORES; row += 2) {
        const int upper = row / CORES, lower = (row + 1) / CORES;
        if (has_row(products, upper) | has_row(products, lower))
            load_fragment(fragments.left[row / 2], part.a[upper] + row % CORES * 128, part.a[lower] + (row + 1) % CORES * 128);
    }
    UNROLL for (int j = 0; j < WARP_COLS; ++j) {
        RightFragment& right = fragments.right[j % LOADED_COLS];
        UNROLL for (int col = j; col < (j % LOADED_COLS ? j : j + LOADED_COLS); ++col)
            if (has_col(products, col)) load_fragment(fragments.right[col - j], part.b[col]);
        const u32 column = products >> j & 0x01010101;
        // Straight-line code for each case lets the dependent instructions of three fragments overlap.
        if (CORES % 2 == 0) multiply_column(sums, fragments, right, j, column);
        else if (column == 0x101) multiply_column(sums, fragments, right, j, 0x101);
        else if (column == 0x001) multiply_column(sums, fragments, right, j, 0x001);
        else if (column == 0x100) multiply_column(sums, fragments, right, j, 0x100);
    }
}

// The instructions truncate their running sum, so a split product is accumulated separately, and then added.
INLINE void multiply_split_tile(float (&sums)[CORES][CORES][2], u32 a, u32 b) {
    RightFragment right, right_remainder;
    load_fragment(right, b), load_fragment(right_remainder, b + TILE_BYTES);
    UNROLL for (int row = 0; row < CORES; row += 2) {
        float product[2][CORES][2] = {};
        LeftFragment left;
        const u32 upper = a + 128 * row;
        load_fragment(left, upper + TILE_BYTES, upper + TILE_BYTES + 128);
        multiply_fragments(product[0], product[1], left, right);
        load_fragment(left, upper, upper + 128);
        multiply_fragments(product[0], product[1], left, right_remainder);
        multiply_fragments(product[0], product[1], left, right);
        UNROLL for (int i = 0; i < min(2, CORES - row); ++i)
            UNROLL for (int j = 0; j < CORES; ++j) sums[row + i][j][0] += product[i][j][0], sums[row + i][j][1] += product[i][j][1];
    }
}

// A float64 tile is panels of 4 columns, which both operands can read without bank conflicts.
template <u32 PRODUCTS>
INLINE void multiply_fp64_tiles(Sums<double>& sums, const WarpProduct& part) {
    const u32 lane = threadIdx.x % 32, b_lane = lane / 16 * 4 * TILE + lane % 4 * 4 + lane / 4 % 4;
    const auto tile = [&](u32 offset) { return (const double*)(shared + offset); };
    UNROLL for (int step = 0; step < FP64_STEPS; ++step) {
        double left[WARP_ROWS][CORES];
        UNROLL for (int i = 0; i < WARP_ROWS; ++i)
            UNROLL for (int core = 0; core < CORES; ++core)
                if (has_row(PRODUCTS, i)) left[i][core] = tile(part.a[i])[lane + step * 4 * TILE + core * 32];
        UNROLL for (int j = 0; j < WARP_COLS; ++j) {
            double right[CORES];
            UNROLL for (int core = 0; core < CORES; ++core)
                if (has_col(PRODUCTS, j)) right[core] = tile(part.b[j])[b_lane + core * 8 * TILE + step * 16];
            UNROLL for (int i = 0; i < WARP_ROWS; ++i)
                if (has_tile(PRODUCTS, i, j)) multiply_fp64_cores(sums[i][j], left[i], right);
        }
    }
}

// Each subset of a warp's products has its own straight-line code. PRODUCTS has those before `CELL`.
template <int CELL = 0, u32 PRODUCTS = 0>
INLINE void dispatch_fp64_products(Sums<double>& sums, const WarpProduct& part) {
    constexpr u32 BIT = 1u << (CELL / WARP_COLS * 8 + CELL % WARP_COLS);
    if constexpr (CELL == WARP_ROWS * WARP_COLS) multiply_fp64_tiles<PRODUCTS>(sums, part);
    else if (part.products & BIT) dispatch_fp64_products<CELL + 1, PRODUCTS | BIT>(sums, part);
    else dispatch_fp64_products<CELL + 1, PRODUCTS>(sums, part);
}

INLINE int read_lane() {  // again, so that no derived value occupies registers during the products
    u32 lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
}

template <class Real>
INLINE Real sum_over_warp(Real x) {
    UNROLL for (int step = 16; step; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
    return x;
}

// Return the sum of squares of a tile's first HEIGHT rows.
INLINE float sum_squares(float (&sums)[CORES][CORES][2]) {
    const int lane = read_lane();
    float total = 0;
    UNROLL for (int row = 0; row < CORES; ++row)
        UNROLL for (int col = 0; col < CORES; ++col)
            UNROLL for (int i = 0; i < 2; ++i)
                if (8 * row + lane / 4 < HEIGHT) total += sums[row][col][i] * sums[row][col][i];
    return sum_over_warp(total);
}

// Write `factor` times a tile row by row, or `add` it, and return the sum of squares.
// Rows from HEIGHT on are zero.
template <class Real>
INLINE double store_tile(Real (&sums)[CORES][CORES][2], double factor, bool add, double* tile) {
    const int lane = read_lane(), group = lane / 4, pair = lane % 4 * 2;
    double total = 0;
    UNROLL for (int row = 0; row < CORES; ++row)
        UNROLL for (int col = 0; col < CORES; ++col) {
            const bool transposed = is_transposed(row, col);
            double* entry = tile + 8 * (row * TILE + col) + (transposed ? pair * TILE + group : group * TILE + pair);
            double2 x = !add ? double2{} : transposed ? double2{entry[0], entry[TILE]} : *(double2*)entry;
            if (8 * row + (transposed ? pair : group) < HEIGHT) x.x += factor * sums[row][col][0];
            if (8 * row + (transposed ? pair + 1 : group) < HEIGHT) x.y += factor * sums[row][col][1];
            if (transposed) entry[0] = x.x, entry[TILE] = x.y;
            else *(double2*)entry = x;
            total += x.x * x.x + x.y * x.y;
        }
    return sum_over_warp(total);
}

// A task is a supertile's index times BLOCK_COUNT plus the index of a block of its tiles.
constexpr u32 BLOCKS_PER_ROW = 8 / BLOCK_COLS, BLOCK_COUNT = 8 / BLOCK_ROWS * BLOCKS_PER_ROW;
INLINE u32 get_first_row(u32 task) { return task % BLOCK_COUNT / BLOCKS_PER_ROW * BLOCK_ROWS; }
INLINE u32 get_first_col(u32 task) { return task % BLOCKS_PER_ROW * BLOCK_COLS; }

// Each thread block runs a `series` of the `task_count` tasks. The float64 kernel, with `add`, accumulates onto the
// float16 kernel's result. That kernel stores no tile whose squared norm is under `min_square`, unless it has
// float64 products or an addend.
extern "C" __global__ void __launch_bounds__(32 * (CONSUMERS + PRODUCERS), RESIDENT)
tile_product(const i64* tasks, u32 task_count, u32 series, const OuterProduct* lists, i64 list_stride,
             const i64* list_offsets, const i64* lengths, const u64* c_masks, const u64* fp64_masks, const i64* slots,
             double* c, double* squares, double factor, const u64* a_masks, const u64* b_masks, const u32* a_offsets,
             const u32* b_offsets, const char* a_tiles, const char* b_tiles,
#if FP64_STEPS
             bool add) {
    const Operand a{a_masks, a_offsets, a_tiles}, b{b_masks, b_offsets, b_tiles};
#else
             const char* a_remainders, const char* b_remainders, const u64* addend_masks, double min_square) {
    const Operand a{a_masks, a_offsets + 1, a_tiles, a_remainders}, b{b_masks, b_offsets + 1, b_tiles, b_remainders};
    constexpr bool add = false;
#endif
    // A series overlaps each task's first loads with the previous one's products. Thread blocks running at the
    // same time still have neighbouring tasks, which share their operands in the cache.
    const u32 first_task = blockIdx.x / SERIES_STRIDE * SERIES_STRIDE * series + blockIdx.x % SERIES_STRIDE;
    const u32 last_task = min(task_count, first_task + SERIES_STRIDE * series);
    initialize_ring();
    const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    if (warp >= CONSUMERS) {
#if PRODUCER_REGISTERS < CONSUMER_REGISTERS && defined(__CUDA_ARCH_FEAT_SM90_ALL)
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
#endif
        Producer producer{warp - CONSUMERS, threadIdx.x % 32};
        for (u32 index = first_task; index < last_task; index += SERIES_STRIDE) {
            const u32 task = tasks[index], supertile = task / BLOCK_COUNT;
            const u64 mask = get_rectangle_mask(BLOCK_ROWS, BLOCK_COLS) << (8 * get_first_row(task) + get_first_col(task));
            const OuterProduct* list = lists + list_offsets[supertile];
#if FP64_STEPS
            producer.produce_stages<1>(list, lengths[3 * supertile], mask, a, b);
#else
            producer.produce_stages<1>(list + list_stride, lengths[3 * supertile + 1], mask, a, b);
            producer.produce_stages<2>(list + 2 * list_stride, lengths[3 * supertile + 2], mask, a, b);
#endif
        }
#if !BULK
        asm volatile("cp.async.wait_all;" ::: "memory");  // a warp must not end before its copies
#endif
    } else {
#if PRODUCER_REGISTERS < CONSUMER_REGISTERS && defined(__CUDA_ARCH_FEAT_SM90_ALL)
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
#endif
        constexpr int WARPS_PER_ROW = BLOCK_COLS / WARP_COLS;
        u32 stage_index = 0;
        for (u32 index = first_task; index < last_task; index += SERIES_STRIDE) {
            const u32 task = tasks[index], supertile = task / BLOCK_COUNT;
            // Warps four apart share a scheduler, and get different rows and columns to balance their load.
            const u32 row = get_first_row(task) + warp / WARPS_PER_ROW * WARP_ROWS;
            const u32 col = get_first_col(task) + (warp + warp / 4) % WARPS_PER_ROW * WARP_COLS;
#if FP64_STEPS
            Sums<double> sums = {};
            consume_stages(stage_index, row, col, [&](const WarpProduct& part) { dispatch_fp64_products(sums, part); });
            const u32 output_mask = fp64_masks[supertile] >> (8 * row + col);
#else
            Fragments fragments = {};  // initialised here, or their registers would be reserved in the whole kernel
            Sums<float> sums = {};
            consume_stages(stage_index, row, col, [&](const WarpProduct& part) { multiply_fp16_tiles(sums, fragments, part); });
            consume_stages(stage_index, row, col, [&](const WarpProduct& part) {
                UNROLL for (int i = 0; i < WARP_ROWS; ++i)
                    UNROLL for (int j = 0; j < WARP_COLS; ++j)
                        if (has_tile(part.products, i, j)) multiply_split_tile(sums[i][j], part.a[i], part.b[j]);
            });
            const u32 output_mask = c_masks[supertile] >> (8 * row + col);
            const u32 required_mask = (fp64_masks[supertile] | addend_masks[supertile]) >> (8 * row + col);
#endif
            const u64 c_mask = c_masks[supertile];
            const i64 first_slot = slots[supertile];
            UNROLL for (int i = 0; i < WARP_ROWS; ++i)
                UNROLL for (int j = 0; j < WARP_COLS; ++j) {
                    if (!has_tile(output_mask, i, j)) continue;
                    const i64 slot = first_slot + count_lower_bits(c_mask, 8 * (row + i) + col + j);
                    double total = 0;
#if !FP64_STEPS
                    if (!has_tile(required_mask, i, j)) total = sum_squares(sums[i][j]) * factor * factor;
                    if (!(total > MIN_EXACT_SQUARES && total < min_square))
#endif
                        total = store_tile(sums[i][j], factor, add, c + slot * TILE * TILE);
                    if (threadIdx.x % 32 == 0) squares[slot] = total;
                }
        }
    }
}
