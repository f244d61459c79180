// The kernel's promise, for builds that Python cannot load: those for another CPU.
//
// A small random model runs a prompt and a draft tree in one pass on three threads. Each row must
// equal, to the bit, its own path run a token at a time on one thread. The last row's logits are
// printed, for comparison between builds.

#include <cstdio>
#include <deque>
#include <memory>
#include <random>

#include "pass.h"

constexpr int64_t WIDTH = 72, INNER = 200, VOCABULARY = 150, NUM_LAYERS = 3, NUM_HEADS = 6, HEAD_SIZE = 24;
constexpr int64_t TRUNK = 45, NUM_NODES = 14, HIDDEN = 1 << 30;
constexpr int64_t TAPS = 4, CHANNELS = (2 + NUM_HEADS) * HEAD_SIZE;

struct State {
    float convolution[TAPS - 1][CHANNELS] = {}, scan[NUM_HEADS][HEAD_SIZE][HEAD_SIZE] = {};
};
struct Pages {
    static constexpr int64_t SIZE = PAGE_SLOTS * 2 * HEAD_SIZE;  // of one layer's keys or values, at most
    std::vector<Word> words = std::vector<Word>(4 * 2 * SIZE);
    const LayerCache cache[2] = {{&words[0], &words[SIZE], 2 * SIZE, 0}, {&words[0], &words[SIZE], 2 * SIZE, 1}};
};
constexpr int32_t TWO_PAGES[] = {3, 1, 0, 2}, ONE_PAGE[] = {3, 0};  // the page tables of both groups
using Route = std::vector<std::pair<int64_t, Move>>;

std::vector<float> random_numbers(int64_t count, float scale, float mean = 0) {
    static std::mt19937 bits;  // the standard fixes its output, and not that of its distributions
    std::vector<float> numbers(count);
    for (float& number : numbers) number = mean + scale * (int(bits() % 2001) - 1000) / 1000;
    return numbers;
}

class Model {
    const FormatName format;
    std::deque<std::vector<float>> vectors;
    std::deque<std::vector<Words>> arenas;
    std::vector<Layer> layers;
    Network network;

    float* keep(std::vector<float> numbers) { return vectors.emplace_back(std::move(numbers)).data(); }
    float* norm(int64_t size) { return keep(random_numbers(size, 0.2f, 1)); }

    Matrix matrix(int64_t num_outputs, int64_t num_inputs) {
        const int64_t stripe_size = round_up(num_outputs, BLOCK) * round_up(num_inputs, BLOCK) / LANES / NUM_STRIPES;  // enough for any format
        Words* const memory = arenas.emplace_back((NUM_STRIPES + 1) * stripe_size).data();
        const Matrix made{memory, memory + NUM_STRIPES * stripe_size, keep(random_numbers(round_up(num_outputs, BLOCK), 0.1f)), format, stripe_size, num_outputs, num_inputs};
        with_format(format, [&](auto kind) {
            std::vector<typename decltype(kind)::Source> weights;
            for (float weight : random_numbers(num_outputs * num_inputs, 2 / std::sqrt(float(num_inputs))))
                weights.push_back(format == FORMAT_F32 ? weight : to_bf16(weight));
            pack<decltype(kind)>(made, weights.data(), Threads(3));
        });
        return made;
    }

public:
    explicit Model(FormatName format) : format(format) {
        const int64_t all_heads = NUM_HEADS * HEAD_SIZE;
        const auto add = [&](Attention attention, DeltaNet delta_net, int64_t num_mixed, int64_t has_state, int64_t index) {
            layers.push_back({attention, delta_net, matrix(WIDTH, num_mixed), matrix(INNER, WIDTH), matrix(INNER, WIDTH), matrix(WIDTH, INNER),
                              norm(WIDTH), norm(WIDTH), has_state, index});
        };
        for (int64_t window : {HIDDEN, int64_t{20}})
            add({matrix(all_heads, WIDTH), matrix(HEAD_SIZE, WIDTH), matrix(HEAD_SIZE, WIDTH), {}, norm(HEAD_SIZE), norm(HEAD_SIZE), window, true},
                {}, all_heads, false, layers.size());
        add({}, {matrix(CHANNELS, WIDTH), matrix(all_heads, WIDTH), matrix(NUM_HEADS, WIDTH), matrix(NUM_HEADS, WIDTH),
                 keep(random_numbers(TAPS * CHANNELS, 0.5f)), keep(random_numbers(NUM_HEADS, 0.1f, 0.1f)), norm(NUM_HEADS), norm(HEAD_SIZE)},
            all_heads, true, 0);
        network = {layers.data(), matrix(VOCABULARY, WIDTH), {1, HEAD_SIZE, NUM_HEADS, HEAD_SIZE, TAPS}, norm(WIDTH),
                   keep(random_numbers(HEAD_SIZE / 2, 0.5f, 0.5f)), NUM_LAYERS, NUM_HEADS, 1, HEAD_SIZE, HEAD_SIZE, 1e-5f, 1};
    }

    // `state` goes along the route.
    Rows run(const Pages& pages, const Segment& segment, const Route& route, State& state, const int64_t* positions, const int64_t* node_positions, const float* embeddings,
             int num_threads) const {
        const int64_t num_steps = route.size();
        const Walk walks[1][NUM_STAGES] = {{{0, num_steps, state.convolution[0]}, {0, num_steps, state.scan[0][0]}}};
        const auto steps = std::make_unique<Step[][NUM_STAGES]>(num_steps);
        for (int64_t i = 0; i < num_steps; i++) {
            steps[i][CONVOLUTION] = {route[i].first, route[i].second, nullptr, state.convolution[0]};
            steps[i][SCAN] = {route[i].first, route[i].second, nullptr, state.scan[0][0]};
        }
        std::vector<int64_t> outputs;
        for (int64_t row = 0; row < segment.num_rows; row++) outputs.push_back(row);
        const Layout layout{{walks, steps.get(), 1}, pages.cache, &segment, positions, node_positions, outputs.data(), 1, segment.num_rows, NUM_NODES, segment.num_rows, {}};
        Rows logits(segment.num_rows, VOCABULARY);
        run_pass(network, layout, embeddings, logits[0], {}, Threads(num_threads));
        return logits;
    }
};

// The rows from the first down to this one. The nodes form a binary tree below the trunk.
std::vector<int64_t> path_to(int64_t row) {
    std::vector<int64_t> path;
    for (; row >= 0; row = row < TRUNK ? row - 1 : TRUNK + (row - TRUNK) / 2 - 1) path.insert(path.begin(), row);
    return path;
}

bool check(FormatName format) {
    constexpr int64_t NUM_ROWS = TRUNK + NUM_NODES;
    const Model model(format);
    const std::vector<float> embeddings = random_numbers(NUM_ROWS * WIDTH, 1);
    std::vector<int64_t> positions, seen(NUM_ROWS * NUM_NODES, HIDDEN);
    Route route;
    for (int64_t row = 0; row < NUM_ROWS; row++) {
        const auto path = path_to(row);
        positions.push_back(path.size() - 1);
        for (size_t position = TRUNK; position < path.size(); position++) seen[row * NUM_NODES + path[position] - TRUNK] = position;
        for (size_t position = std::min(row, TRUNK); position < path.size(); position++)
            route.push_back({path[position], position != TRUNK ? ON : row == TRUNK ? MARK : RETURN});
    }
    Pages pages;
    State spent, trunk;
    Rows together = model.run(pages, {TWO_PAGES, TRUNK, NUM_ROWS, 0, NUM_ROWS}, route, spent, positions.data(), seen.data(), embeddings.data(), 3);

    bool is_equal = true;
    for (int64_t row = 0; row < NUM_ROWS; row++) {
        const auto path = path_to(row);
        State state = trunk;
        for (int64_t position = std::min(row, TRUNK); position < int64_t(path.size()); position++) {
            const Segment plain{position < PAGE_SLOTS ? ONE_PAGE : TWO_PAGES, position + 1, position + 1, 0, 1};
            const State before = state;
            for (int num_threads : {3, 1}) {  // with one KV head, three threads must share its queries
                Rows alone = model.run(pages, plain, {{0, ON}}, state = before, &position, seen.data(), &embeddings[path[position] * WIDTH], num_threads);
                is_equal &= std::memcmp(alone[0], together[path[position]], VOCABULARY * sizeof(float)) == 0;
            }
        }
        if (row < TRUNK) trunk = state;
    }
    for (int64_t token = 0; token < VOCABULARY; token++) std::printf("%.9g ", together[NUM_ROWS - 1][token]);
    std::printf("\n");
    return is_equal;
}

int main() {
    bool is_exact = true;
    for (FormatName format : {FORMAT_F32, FORMAT_QUICK_BF16, FORMAT_Q8, FORMAT_Q4}) is_exact &= check(format);
    return !is_exact;
}
