// What kernel.py calls. A row's result is the same to the bit whatever other rows a call has, and
// however many threads.

#include <new>

#include "pass.h"

namespace {

// Returns false if memory ran out.
template <class Action>
bool call(int num_threads, Action action, Team team = nullptr) try {
    action(Threads(num_threads, team));
    return true;
} catch (const std::bad_alloc&) {
    return false;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int edgespec_lanes() { return LANES; }

// Returns how many weights share a scale, or 0 if they have none.
int edgespec_scale_span(int name) {
    return with_format(FormatName(name), [](auto format) { return format.IS_SCALED ? format.SPAN : 0; });
}

bool edgespec_pack(int num_threads, const Matrix* matrix, const void* source) {
    return call(num_threads, [&](const Threads& threads) {
        with_format(matrix->format, [&](auto format) {
            pack<decltype(format)>(*matrix, static_cast<const typename decltype(format)::Source*>(source), threads);
        });
    });
}

bool edgespec_multiply(int num_threads, const Matrix* matrix, const float* rows, int64_t num_rows, float* outputs, Team team) {
    return call(num_threads, [&](const Threads& threads) {
        Inputs inputs(threads);
        inputs.take(rows, num_rows, matrix->num_inputs);
        inputs.multiply_by(*matrix, outputs);
    }, team);
}

bool edgespec_run(int num_threads, const Network* network, const Layout* layout, const float* embeddings, float* logits, const Taps* taps) {
    return call(num_threads, [&](const Threads& threads) { run_pass(*network, *layout, embeddings, logits, *taps, threads); });
}
}
#pragma GCC visibility pop
