// What one core can do at most, for roofline.py: read memory, and do the kernel's own arithmetic.

#include "matrix.h"

extern "C" {

// Reads every byte, in as many streams as the kernel has.
Word read_all(const char* memory, int64_t num_bytes) {
    const int64_t stripe = num_bytes / NUM_STRIPES - 512;
    Words sum{};
    for (int64_t at = 0; at < stripe; at += 64)
        for (int64_t first = at; first < NUM_STRIPES * stripe; first += stripe)
            for (size_t byte = 0; byte < 64; byte += sizeof(Words)) sum += load<Words>(memory + first + byte);
    Word total = 0;
    for (int lane = 0; lane < LANES; lane++) total += sum[lane];
    return total;
}

// Multiplies and adds with nothing to load, unpack or scale. Returns how many products that was.
int64_t multiply_in_registers(int name, int64_t num_steps) {
    return with_format(FormatName(name), [&](auto format) {
        using Format = decltype(format);
        volatile Word zero = 0;
        const Words some = splat(zero);
        typename Format::Sum sums[2 * TILE_ROWS];
        unrolled<2 * TILE_ROWS>([&](auto i) INLINE { sums[i] = (typename Format::Sum)splat(zero); });
        for (int64_t step = 0; step < num_steps; step++) unrolled<2 * TILE_ROWS>([&](auto i) INLINE { sums[i] = Format::add(sums[i], some, some); });
        unrolled<2 * TILE_ROWS>([&](auto i) INLINE { zero = sums[i][0]; });
        return num_steps * 2 * TILE_ROWS * LANES * Format::DEPTH / Format::PARTS;
    });
}
}
