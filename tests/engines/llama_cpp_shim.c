// Preloaded into llama.cpp to plant the fault that PLANTED names, with no need for its sources.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"

#define REAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

static bool planted(const char *name) { return !strcmp(getenv("PLANTED"), name); }

int32_t llama_decode(struct llama_context *context, struct llama_batch batch) {
    static int calls;
    if (planted("crash") && calls++ == 2) raise(SIGSEGV);
    return REAL(llama_decode)(context, batch);
}

struct llama_context *llama_init_from_model(struct llama_model *model, struct llama_context_params params) {
    if (planted("base") || (planted("hidden") && !params.cb_eval)) params.rope_freq_base = 1e4f;
    // Another kernel for the same maths, as fusion is.
    if (planted("harmless") && !params.cb_eval) params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    return REAL(llama_init_from_model)(model, params);
}
