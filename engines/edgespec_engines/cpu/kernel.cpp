// What kernel.py calls. A row's result is the same to the bit whatever other rows a call has, and
// however many threads. The threads are passed in, since our OpenMP may not be torch's.

#include <new>

#include "pass.h"

namespace {

// Returns false if memory ran out. kernel.py numbers the formats.
template <class Action>
bool with_format(int format, Action action) try {
    format == 0 ? action(F32{}) : format == 1 ? action(Bf16{}) : action(Int8{});
    return true;
} catch (const std::bad_alloc&) {
    return false;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int edgespec_lanes() { return LANES; }

bool edgespec_pack(int format, int threads, const Matrix* matrix, const void* source) {
    return with_format(format, [&](auto kind) {
        pack<decltype(kind)>(*matrix, static_cast<const typename decltype(kind)::Source*>(source), {threads});
    });
}

bool edgespec_multiply(int format, int threads, const Matrix* matrix, const float* inputs, int64_t num_rows, float* outputs) {
    return with_format(format, [&](auto kind) {
        Staged<decltype(kind)> staged;
        staged.fill(inputs, num_rows, matrix->num_inputs, matrix->num_inputs, {threads});
        multiply(*matrix, staged, outputs, {threads});
    });
}

bool edgespec_run(int format, int threads, const Network* network, const Layout* layout, const float* embeddings, float* logits) {
    return with_format(format, [&](auto kind) { Pass<decltype(kind)>(*network, *layout, {threads}).run(embeddings, logits); });
}
}
