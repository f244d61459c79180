// Matrix products of a few rows with prepacked weights, for the CPU that this is compiled on.
//
// A pass reads every weight from memory once, and that takes longer than the arithmetic for several
// rows. So the weights lie in the order in which they are used, and are fetched ahead while the
// arithmetic runs: the first few draft nodes then cost next to nothing.
//
// Every output is one running sum in the order of the inputs. So a row's result is the same to the
// bit whatever other rows there are, and however many threads.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace {

// A tile keeps two sums per row in registers, and needs four more registers.
#if defined(__AVX512BW__)
constexpr int LANES = 16, TILE_ROWS = 12;
#elif defined(__AVX2__)
constexpr int LANES = 8, TILE_ROWS = 6;
#elif defined(__aarch64__)
constexpr int LANES = 4, TILE_ROWS = 12;
#else
constexpr int LANES = 4, TILE_ROWS = 6;
#endif

// A panel holds the weights of two vectors of outputs, interleaved so that a shift parts them.
constexpr int PANEL_WIDTH = 2 * LANES;
// Work is dealt out in pairs of panels, which a tile of few rows has the registers to take at once.
constexpr int PAIR_WIDTH = 2 * PANEL_WIDTH;
constexpr int FETCH_AHEAD_BYTES = 256 * LANES;

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

// Left to choose, a compiler might fuse the two in one tile and not in another.
Floats multiply_add(Floats a, float b, Floats c) {
#if defined(__AVX512BW__)
    return _mm512_fmadd_ps(a, _mm512_set1_ps(b), c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, _mm256_set1_ps(b), c);
#elif defined(__aarch64__)
    return vfmaq_n_f32(c, a, b);
#else
    return a * b + c;
#endif
}

// In each lane, the dot product of the two 16-bit halves of `a` with those of `b`.
Ints dot_pairs(Ints a, int32_t b) {
#if defined(__AVX512BW__)
    return (Ints)_mm512_madd_epi16((__m512i)a, _mm512_set1_epi32(b));
#elif defined(__AVX2__)
    return (Ints)_mm256_madd_epi16((__m256i)a, _mm256_set1_epi32(b));
#else
    return (a << 16 >> 16) * int16_t(b) + (a >> 16) * (b >> 16);
#endif
}

float from_bf16(uint16_t bits) {
    uint32_t wide = uint32_t{bits} << 16;
    float value;
    std::memcpy(&value, &wide, sizeof value);
    return value;
}

// Weights as they are, with float32 inputs and sums.
struct Bf16 {
    using Weight = uint16_t;
    using Input = float;
    using Vector = Floats;
    static constexpr int DEPTH = 1;  // inputs per step

    static float weight_scale(const uint16_t*, int64_t) { return 1; }
    static Weight weight(uint16_t bits, float) { return bits; }
    static float input_scale(const float*, int64_t) { return 1; }
    static Input input(float value, float) { return value; }
    static Vector low(Ints packed) { return (Floats)(packed << 16); }
    static Vector high(Ints packed) { return (Floats)(packed & ~0xffff); }
    static Vector add(Vector sum, Vector weights, const Input* inputs) {
        return multiply_add(weights, *inputs, sum);
    }
};

// Weights in 8 bits with a scale per output, and inputs in 16 bits with a scale per row. A few
// activations are thousands of times the rest, which 8 bits would round to nothing.
struct Int8 {
    using Weight = int8_t;
    using Input = int16_t;
    using Vector = Ints;
    static constexpr int DEPTH = 2;

    static float weight_scale(const uint16_t* weights, int64_t count) {
        uint16_t largest = 0x0d80;  // 2^-100, so that a row of zeros has a scale too
        for (int64_t i = 0; i < count; i++) largest = std::max<uint16_t>(largest, weights[i] & 0x7fff);
        return from_bf16(largest) / 127;
    }
    static Weight weight(uint16_t bits, float inverse) { return rounded(from_bf16(bits) * inverse); }

    static float input_scale(const float* inputs, int64_t count) {
        float largest = 0x1p-100f, total = 0;
#pragma omp simd reduction(max : largest) reduction(+ : total)
        for (int64_t i = 0; i < count; i++) {
            largest = std::max(largest, std::fabs(inputs[i]));
            total += std::fabs(inputs[i]);
        }
        return std::max(largest / 32000, total * (127 / 2e9f));  // so that no sum can overflow
    }
    static Input input(float value, float inverse) { return rounded(value * inverse); }

    static int rounded(float value) { return int(value + std::copysign(0.5f, value)); }
    static Vector low(Ints packed) { return (Ints)((Shorts)packed << 8 >> 8); }
    static Vector high(Ints packed) { return (Ints)((Shorts)packed >> 8); }
    static Vector add(Vector sum, Vector weights, const Input* inputs) {
        int32_t both;
        std::memcpy(&both, inputs, sizeof both);
        return sum + dot_pairs(weights, both);
    }
};

struct Matrix {
    Ints* panels;   // [panel][step]
    float* scales;  // [output]
    int64_t num_outputs, num_inputs, is_int8;

    int64_t width() const { return (num_outputs + PAIR_WIDTH - 1) / PAIR_WIDTH * PAIR_WIDTH; }
    int64_t num_steps() const { return is_int8 ? num_inputs / Int8::DEPTH : num_inputs; }
};

template <class Format>
void pack(const Matrix& matrix, const uint16_t* source) {
    constexpr int DEPTH = Format::DEPTH;
    using Step = typename Format::Weight[LANES][DEPTH][2];
    const int64_t num_inputs = matrix.num_inputs, num_steps = matrix.num_steps();
#pragma omp parallel for
    for (int64_t first = 0; first < matrix.width(); first += PANEL_WIDTH) {
        Step* steps = reinterpret_cast<Step*>(matrix.panels + first / PANEL_WIDTH * num_steps);
        const uint16_t* rows[PANEL_WIDTH];
        float inverses[PANEL_WIDTH];
        for (int i = 0; i < PANEL_WIDTH; i++) {
            // The padding repeats the last output.
            rows[i] = source + std::min(first + i, matrix.num_outputs - 1) * num_inputs;
            inverses[i] = 1 / (matrix.scales[first + i] = Format::weight_scale(rows[i], num_inputs));
        }
        for (int64_t step = 0; step < num_steps; step++)
            for (int i = 0; i < PANEL_WIDTH; i++)
                for (int j = 0; j < DEPTH; j++)
                    steps[step][i % LANES][j][i / LANES] = Format::weight(rows[i][step * DEPTH + j], inverses[i]);
    }
}

template <class Format>
struct Tile {
    const typename Format::Input* inputs;  // [step][row][DEPTH]
    const float* scales;                   // [row]
    float* outputs;                        // [row][width]
    int num_rows;
};

// What a tile fetches as it computes: two streams in turn, which a core reads faster than one.
struct Fetch {
    const char* ahead;
    int64_t step_bytes, apart_bytes;
};

// Computes the outputs from `first` on.
template <class Format, int ROWS, int PANELS>
void run_tile(const Matrix& matrix, const Tile<Format>& tile, int64_t first, Fetch fetch) {
    const int64_t num_steps = matrix.num_steps(), width = matrix.width();
    const Ints* weights = matrix.panels + first / PANEL_WIDTH * num_steps;
    const auto* inputs = tile.inputs;
    typename Format::Vector sums[ROWS][2 * PANELS] = {};
#pragma GCC unroll 2
    for (int64_t step = 0; step < num_steps; step++, inputs += ROWS * Format::DEPTH, fetch.ahead += fetch.step_bytes) {
#pragma GCC unroll 2
        for (int panel = 0; panel < PANELS; panel++) {
            __builtin_prefetch(fetch.ahead + (step + panel) % 2 * fetch.apart_bytes, 0, 2);
            const Ints packed = weights[panel * num_steps + step];
            const auto low = Format::low(packed), high = Format::high(packed);
#pragma GCC unroll 12
            for (int row = 0; row < ROWS; row++) {
                auto* pair = sums[row] + 2 * panel;
                pair[0] = Format::add(pair[0], low, inputs + row * Format::DEPTH);
                pair[1] = Format::add(pair[1], high, inputs + row * Format::DEPTH);
            }
        }
    }
#pragma GCC unroll 12
    for (int row = 0; row < ROWS; row++)
#pragma GCC unroll 4
        for (int i = 0; i < 2 * PANELS; i++) {
            Floats result;
            std::memcpy(&result, matrix.scales + first + i * LANES, sizeof result);
            result *= __builtin_convertvector(sums[row][i], Floats) * tile.scales[row];
            std::memcpy(tile.outputs + row * width + first + i * LANES, &result, sizeof result);
        }
}

// Calls `action` with `count` as a constant, so that a tile's sums can live in registers.
template <int MAX, class Action>
void with_constant(int count, Action action) {
    if constexpr (MAX > 1)
        if (count < MAX) return with_constant<MAX - 1>(count, action);
    action(std::integral_constant<int, MAX>{});
}

template <class Format>
void run_pair(const Matrix& matrix, const std::vector<Tile<Format>>& tiles, int64_t first) {
    const int64_t num_tiles = tiles.size(), num_steps = matrix.num_steps();
    const int64_t panel_bytes = num_steps * sizeof(Ints);
    const char* pair = reinterpret_cast<const char*>(matrix.panels) + first / PANEL_WIDTH * panel_bytes;
    Fetch fetch{pair + FETCH_AHEAD_BYTES, sizeof(Ints), panel_bytes};
    if (num_tiles == 1 && tiles[0].num_rows <= TILE_ROWS / 2)
        return with_constant<TILE_ROWS / 2>(tiles[0].num_rows, [&](auto rows) {
            run_tile<Format, rows, 2>(matrix, tiles[0], first, fetch);
        });
    if (num_tiles == 1 && LANES == 16)  // a pair of such wide panels may not fit into the L2 cache
        fetch.apart_bytes = 0;
    else  // only a panel's first tile would wait for memory, so each fetches its share of the next pair
        fetch = {pair + 2 * panel_bytes, (int64_t{sizeof(Ints)} / 2 + num_tiles - 1) / num_tiles, panel_bytes};
    for (int64_t column : {first, first + PANEL_WIDTH})
        for (const auto& tile : tiles) {
            with_constant<TILE_ROWS>(tile.num_rows, [&](auto rows) {
                run_tile<Format, rows, 1>(matrix, tile, column, fetch);
            });
            fetch.ahead += fetch.step_bytes * num_steps;
        }
}

template <class Format>
void multiply(const Matrix& matrix, const float* inputs, int64_t num_rows, float* outputs, void* scratch, int threads) {
    constexpr int DEPTH = Format::DEPTH;
    const int64_t num_inputs = matrix.num_inputs, num_steps = matrix.num_steps();
    const int64_t num_tiles = (num_rows + TILE_ROWS - 1) / TILE_ROWS;
    auto* staged = static_cast<typename Format::Input*>(scratch);
    std::vector<float> scales(num_rows);
    std::vector<Tile<Format>> tiles(num_tiles);
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (int64_t i = 0; i < num_tiles; i++) {
            const int64_t start = num_rows * i / num_tiles;
            const int count = num_rows * (i + 1) / num_tiles - start;
            auto* target = staged + start * num_inputs;
            tiles[i] = {target, &scales[start], outputs + start * matrix.width(), count};
            for (int row = 0; row < count; row++) {
                const float* values = inputs + (start + row) * num_inputs;
                const float inverse = 1 / (scales[start + row] = Format::input_scale(values, num_inputs));
                for (int64_t step = 0; step < num_steps; step++)
                    for (int j = 0; j < DEPTH; j++)
                        target[(step * count + row) * DEPTH + j] = Format::input(values[step * DEPTH + j], inverse);
            }
        }
#pragma omp for schedule(static)
        for (int64_t first = 0; first < matrix.width(); first += PAIR_WIDTH) run_pair(matrix, tiles, first);
    }
}

}  // namespace

extern "C" {

int pair_width() { return PAIR_WIDTH; }

void pack(const void* packed, const uint16_t* source) {
    const auto& matrix = *static_cast<const Matrix*>(packed);
    (matrix.is_int8 ? pack<Int8> : pack<Bf16>)(matrix, source);
}

// `scratch` has the size of `inputs`. `threads` is passed on, since our OpenMP may not be torch's.
void multiply(const void* packed, const float* inputs, int64_t num_rows, float* outputs, void* scratch, int threads) {
    const auto& matrix = *static_cast<const Matrix*>(packed);
    (matrix.is_int8 ? multiply<Int8> : multiply<Bf16>)(matrix, inputs, num_rows, outputs, scratch, threads);
}
}
