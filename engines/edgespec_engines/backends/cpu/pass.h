// One pass of a Llama-like model, from the embeddings of its rows to their logits.
#pragma once

#include "attention.h"
#include "matmul.h"

struct Layer {
    Matrix query, key, value, output, gate, up, down;
    const float *attention_norm, *mlp_norm;
    const float *query_norm, *key_norm;  // or null
    int64_t window;
};

struct Network {
    const Layer* layers;
    Matrix unembedding;
    const float *norm, *frequencies;
    int64_t num_layers, num_heads, num_kv_heads, head_size;
    float epsilon;
};

struct Layout {
    const Segment* segments;
    const int64_t *positions, *node_positions, *output_rows;
    int64_t num_segments, num_rows, max_nodes, num_outputs;
};

// Queries that attend together, and so read their keys and values once. They are of one sequence and
// one KV head, among whose queries they are counted row by row.
struct QueryRun {
    const Segment* segment;
    int64_t kv_head, first;
    int count;
};

// Runs are as long as still gives every thread one, even if there is one row and one KV head.
inline std::vector<QueryRun> split_queries(const Network& network, const Layout& layout, int num_threads) {
    std::vector<QueryRun> runs;
    for (int length = QUERIES_AT_ONCE; length > 0 && int64_t(runs.size()) < num_threads; length--) {
        runs.clear();
        // Heads first, so that each thread has a like share of long and short sequences.
        for (int64_t kv_head = 0; kv_head < network.num_kv_heads; kv_head++)
            for (const Segment* segment = layout.segments; segment < layout.segments + layout.num_segments; segment++) {
                const int64_t total = segment->num_rows * network.num_heads / network.num_kv_heads;
                for (int64_t first = 0; first < total; first += length)
                    runs.push_back({segment, kv_head, first, int(std::min<int64_t>(length, total - first))});
            }
    }
    return runs;
}

// Rows of numbers, each padded to whole blocks.
struct Rows {
    const int64_t size, width;
    std::vector<float> numbers;

    Rows(int64_t count, int64_t size) : size(size), width(round_up(size, BLOCK)), numbers(count * width) {}
    float* operator[](int64_t row) { return numbers.data() + row * width; }
};

template <class Format>
class Pass {
    using CachedHead = Head<std::conditional_t<std::is_same_v<Format, F32>, F32, WidenedBf16>>;
    const Network& network;
    const Layout& layout;
    const Threads& threads;
    int64_t num_rows = layout.num_rows;
    const Layer& shape = network.layers[0];
    Rows hidden{num_rows, shape.query.num_inputs}, spare{num_rows, hidden.size};
    Rows queries{num_rows, shape.query.num_outputs}, attended{num_rows, queries.size};
    Rows keys{num_rows, shape.key.num_outputs}, values{num_rows, keys.size};
    Rows gates{num_rows, shape.gate.num_outputs}, ups{num_rows, gates.size};
    Rows turns{num_rows, network.head_size};  // RoPE's cosines, and then its sines
    Rows weights{threads.count, QUERIES_AT_ONCE * largest_room()};
    Staged<Format> staged;
    const int64_t group = network.num_heads / network.num_kv_heads;
    const std::vector<QueryRun> query_runs = split_queries(network, layout, threads.count);
    std::vector<const Segment*> segment_of;  // [row]

public:
    Pass(const Network& network, const Layout& layout, const Threads& threads) : network(network), layout(layout), threads(threads) {
        for (int64_t i = 0; i < layout.num_segments; i++) segment_of.insert(segment_of.end(), layout.segments[i].num_rows, layout.segments + i);
    }

    void run(const float* embeddings, float* logits) {
        const int64_t half = network.head_size / 2;
        threads.for_each(num_rows, [&](int64_t row, int) {
            std::copy_n(embeddings + row * hidden.size, hidden.size, hidden[row]);
            for (int64_t i = 0; i < half; i++) {
                const float angle = layout.positions[row] * network.frequencies[i];
                turns[row][i] = std::cos(angle), turns[row][half + i] = std::sin(angle);
            }
        });
        for (int64_t number = 0; number < network.num_layers; number++) {
            const Layer& layer = network.layers[number];
            attend(layer, number);
            if (number + 1 == network.num_layers) keep_output_rows();
            add_product(layer.output, attended);
            feed_forward(layer);
        }
        stage_normalised(network.norm);
        multiply(network.unembedding, staged, logits, threads);
    }

private:
    int64_t largest_room() const {
        int64_t room = 0;
        for (int64_t i = 0; i < layout.num_segments; i++) room = std::max(room, layout.segments[i].room);
        return room;
    }

    void attend(const Layer& layer, int64_t number) {
        stage_normalised(layer.attention_norm);
        multiply(layer.query, staged, queries[0], threads);
        multiply(layer.key, staged, keys[0], threads);
        multiply(layer.value, staged, values[0], threads);
        threads.for_each(network.num_kv_heads * num_rows, [&](int64_t index, int) {
            write_to_cache(layer, number, index / num_rows, index % num_rows);
        });
        threads.for_each(query_runs.size(), [&](int64_t index, int thread) {
            attend_with(layer, number, query_runs[index], weights[thread]);
        });
    }

    CachedHead cached_head(const Layer& layer, int64_t number, int64_t kv_head, const Segment& segment) const {
        return {segment, number * network.num_kv_heads + kv_head, network.head_size, layer.window};
    }

    void write_to_cache(const Layer& layer, int64_t number, int64_t kv_head, int64_t row) {
        const Segment& segment = *segment_of[row];
        const int64_t column = kv_head * network.head_size;
        rotate(keys[row] + column, layer.key_norm, turns[row], 1);
        cached_head(layer, number, kv_head, segment).write(segment.slot_of(row), keys[row] + column, values[row] + column);
    }

    void attend_with(const Layer& layer, int64_t number, const QueryRun& run, float* scratch) {
        const Segment& segment = *run.segment;
        const int64_t size = network.head_size;
        Query some[QUERIES_AT_ONCE];
        for (int i = 0; i < run.count; i++) {
            const int64_t row = segment.first_row + (run.first + i) / group;
            const int64_t column = (run.kv_head * group + (run.first + i) % group) * size;
            rotate(queries[row] + column, layer.query_norm, turns[row], 1 / std::sqrt(float(size)));
            some[i] = {queries[row] + column, attended[row] + column, segment.slot_of(row), layout.positions[row],
                       layout.node_positions + row * layout.max_nodes};
        }
        const CachedHead cache = cached_head(layer, number, run.kv_head, segment);
        with_constant<QUERIES_AT_ONCE>(run.count, [&](auto known) { cache.template attend<known>(some, scratch); });
    }

    void rotate(float* numbers, const float* norm, const float* turn, float scale) const {
        if (norm) normalise(numbers, norm, network.head_size, numbers);
        const int64_t half = network.head_size / 2;
        for (int64_t i = 0; i < half; i++) {
            const float x = numbers[i] * scale, y = numbers[half + i] * scale;
            numbers[i] = x * turn[i] - y * turn[half + i];
            numbers[half + i] = y * turn[i] + x * turn[half + i];
        }
    }

    // After the last attention, no row is of use to another.
    void keep_output_rows() {
        num_rows = layout.num_outputs;
        for (int64_t row = 0; row < num_rows; row++)
            for (Rows* rows : {&hidden, &attended})
                std::memmove((*rows)[row], (*rows)[layout.output_rows[row]], rows->size * sizeof(float));
    }

    void feed_forward(const Layer& layer) {
        stage_normalised(layer.mlp_norm);
        multiply(layer.gate, staged, gates[0], threads);
        multiply(layer.up, staged, ups[0], threads);
        threads.for_each(num_rows, [&](int64_t row, int) {
            for (int64_t i = 0; i < gates.size; i += LANES) {
                const auto gate = load<Floats>(gates[row] + i);
                store(gates[row] + i, gate / (1 + exponential(-gate)) * load<Floats>(ups[row] + i));
            }
        });
        add_product(layer.down, gates);
    }

    void add_product(const Matrix& matrix, Rows& inputs) {
        staged.fill(inputs[0], num_rows, inputs.width, inputs.size, threads);
        multiply(matrix, staged, spare[0], threads);
        for (int64_t i = 0; i < num_rows * hidden.width; i++) hidden.numbers[i] += spare.numbers[i];
    }

    void stage_normalised(const float* norm) {
        threads.for_each(num_rows, [&](int64_t row, int) { normalise(hidden[row], norm, hidden.size, spare[row]); });
        staged.fill(spare[0], num_rows, spare.width, spare.size, threads);
    }

    void normalise(const float* numbers, const float* norm, int64_t count, float* target) const {
        Floats squares{};
        float total = 0;
        int64_t i = 0;
        for (; i + LANES <= count; i += LANES) squares = multiply_add(load<Floats>(numbers + i), load<Floats>(numbers + i), squares);
        for (; i < count; i++) total += numbers[i] * numbers[i];
        for (int lane = 0; lane < LANES; lane++) total += squares[lane];
        const float scale = 1 / std::sqrt(total / count + network.epsilon);
        for (i = 0; i < count; i++) target[i] = numbers[i] * scale * norm[i];
    }
};
