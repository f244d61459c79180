# `make install` has CMake read this as it builds llama-cpp-python. We load only libllama and ggml,
# and the package would also compile llama.cpp's libraries for its tools and for images. No flag
# turns the former off, since the package forces it on in CMake's cache. A plain variable hides that.
set(LLAMA_BUILD_COMMON OFF)
set(LLAVA_BUILD OFF)
