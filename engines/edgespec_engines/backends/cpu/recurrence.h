// The convolution and the scan of Gated DeltaNet, along the routes of states/walk.py.
//
// A token is one step from its parent's state, whether it is a node, in a prefill, or replayed from
// its record. So its result is the same to the bit. A strip of the state follows a whole route while
// it lies in the CPU's cache.
#pragma once

#include "formats.h"
#include "threads.h"

constexpr float LENGTH_EPSILON = 1e-6f;  // as in states/recurrence.py

enum Stage { CONVOLUTION, SCAN, NUM_STAGES };
enum Move : int64_t { ON, MARK, RETURN };

struct Walk {
    int64_t first, end;
    const float* start;
};

struct Step {
    int64_t row;  // negative if the step is replayed
    Move move;
    float *record, *save;  // or null
};

struct Routes {
    const Walk (*walks)[NUM_STAGES];
    const Step (*steps)[NUM_STAGES];
    int64_t num_walks;
};

// One layer's part in one stage of the routes.
class Recurrence {
    const Routes& routes;
    const Stage stage;
    const int64_t layer;
    Rows &inputs, &outputs;
    const Threads& threads;

public:
    Recurrence(const Routes& routes, Stage stage, int64_t layer, Rows& inputs, Rows& outputs, const Threads& threads)
        : routes(routes), stage(stage), layer(layer), inputs(inputs), outputs(outputs), threads(threads) {
        for (int64_t index = 0; index < routes.walks[routes.num_walks - 1][stage].end; index++)
            if (const Step& step = routes.steps[index][stage]; step.row >= 0 && step.record)
                std::copy_n(inputs[step.row], inputs.size, step.record + layer * inputs.size);
    }

    // `weights` is [length][channels].
    void convolve(const float* weights, int64_t length) const {
        const int64_t channels = inputs.size, num_strips = round_up(channels, STRIP) / STRIP;
        threads.for_each(routes.num_walks * num_strips, [&](int64_t index, int) {
            const int64_t first = index % num_strips * STRIP, count = std::min(STRIP, channels - first);
            const Strip strip{layer * (length - 1) * channels + first, length - 1, channels, count};
            follow(index / num_strips, strip, [&](Line* earlier, const float* input, float* output) {
                const Line newest = Line::read(input + first, count);
                Line sum{};
                for (int64_t tap = 0; tap < length; tap++) {
                    const Line factor = Line::read(weights + tap * channels + first, count), &taken = tap + 1 < length ? earlier[tap] : newest;
                    for (int i = 0; i < VECTORS; i++) sum.parts[i] = multiply_add(factor.parts[i], taken.parts[i], sum.parts[i]);
                    if (tap > 0) earlier[tap - 1] = taken;
                }
                if (output) sum.write(output + first, count);
            });
        });
    }

    // See Scan in states/recurrence.py. Here queries and keys come scaled, and decays as factors.
    void scan(int64_t num_key_heads, int64_t key_size, int64_t num_heads, int64_t value_size) const {
        const int64_t num_keys = num_key_heads * key_size, num_strips = round_up(value_size, STRIP) / STRIP;
        threads.for_each(routes.num_walks * num_heads * num_strips, [&](int64_t index, int) {
            const int64_t head = index / num_strips % num_heads, first = index % num_strips * STRIP;
            const int64_t count = std::min(STRIP, value_size - first), column = head * value_size + first;
            const Strip strip{(layer * num_heads + head) * key_size * value_size + first, key_size, value_size, count};
            follow(index / num_strips / num_heads, strip, [&](Line* state, const float* input, float* output) {
                const float *query = input + head / (num_heads / num_key_heads) * key_size, *key = query + num_keys;
                const float decay = input[inputs.size - 2 * num_heads + head], rate = input[inputs.size - num_heads + head];
                Line written = Line::read(input + 2 * num_keys + column, count), known{}, found{};
                for (int64_t line = 0; line < key_size; line++)
                    for (int i = 0; i < VECTORS; i++) known.parts[i] = multiply_add(splat(key[line]), state[line].parts[i], known.parts[i]);
                for (int i = 0; i < VECTORS; i++) written.parts[i] = rate * (written.parts[i] - decay * known.parts[i]);
                for (int64_t line = 0; line < key_size; line++) {
                    const Floats of_key = splat(key[line]), of_query = splat(query[line]);
                    for (int i = 0; i < VECTORS; i++) {
                        state[line].parts[i] = multiply_add(of_key, written.parts[i], decay * state[line].parts[i]);
                        found.parts[i] = multiply_add(of_query, state[line].parts[i], found.parts[i]);
                    }
                }
                if (output) found.write(output + column, count);
            });
        });
    }

private:
    static constexpr int VECTORS = 4;  // enough sums at once to hide the latency of each
    static constexpr int64_t STRIP = VECTORS * LANES;

    struct Line {
        Floats parts[VECTORS];

        static Line read(const float* numbers, int64_t count) {
            if (count == STRIP) return load<Line>(numbers);
            Line padded{};
            std::memcpy(&padded, numbers, count * sizeof(float));
            return padded;
        }
        void write(float* numbers, int64_t count) const {
            if (count == STRIP) return store(numbers, *this);
            std::memcpy(numbers, this, count * sizeof(float));
        }
    };

    // Some columns of a matrix within a state.
    struct Strip {
        int64_t offset, num_lines, stride, count;
    };

    template <class Advance>
    void follow(int64_t number, Strip strip, Advance advance) const {
        const Walk& walk = routes.walks[number][stage];
        static thread_local std::vector<Line> scratch;
        scratch.resize(std::max<size_t>(scratch.size(), 2 * strip.num_lines));
        Line *state = scratch.data(), *mark = state + strip.num_lines;
        for (int64_t line = 0; line < strip.num_lines; line++) state[line] = Line::read(walk.start + strip.offset + line * strip.stride, strip.count);
        for (int64_t index = walk.first; index < walk.end; index++) {
            const Step& step = routes.steps[index][stage];
            if (step.move == MARK) std::copy_n(state, strip.num_lines, mark);
            if (step.move == RETURN) std::copy_n(mark, strip.num_lines, state);
            if (step.row < 0)
                advance(state, step.record + layer * inputs.size, nullptr);
            else
                advance(state, inputs[step.row], outputs[step.row]);
            for (int64_t line = 0; step.save && line < strip.num_lines; line++)
                state[line].write(step.save + strip.offset + line * strip.stride, strip.count);
        }
    }
};
