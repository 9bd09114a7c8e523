// Runs an unpatched llama.cpp and appends its tensors to a layerdiff trace.
//
// It is compiled against the headers of the build under test, because their structs change between releases.
// Settings come as KEY=VALUE arguments. Standard input has one line for each forward call: a count, then the ids.
// Standard output gets one line after each call. Status 2 means that llama.cpp refused the model or the settings.

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-backend.h"
#include "ggml.h"
#include "llama.h"

enum { REFUSED = 2, FAILED = 3, CANNOT_WRITE = 4 };

typedef struct {
    void *bytes;
    size_t size;
} Buffer;

typedef struct {
    FILE *index, *data;
    int64_t offset;
    int call, first, count;  // the current call, its first position and its number of tokens
    bool on_device;
    Buffer fetched, gathered;
} Trace;

typedef struct {
    int *lengths, calls;
    llama_token *tokens;
    int total;
} Input;

static char **arguments;

static void stop(int status, const char *message) {
    fprintf(stderr, "%s\n", message);
    exit(status);
}

static void *reserve(Buffer *buffer, size_t size) {
    if (size > buffer->size) {
        buffer->size = 2 * size;
        if (!(buffer->bytes = realloc(buffer->bytes, buffer->size))) stop(FAILED, "out of memory");
    }
    return buffer->bytes;
}

static const char *setting(const char *key) {
    size_t length = strlen(key);
    for (char **each = arguments; *each; each++) {
        if (!strncmp(*each, key, length) && (*each)[length] == '=') return *each + length + 1;
    }
    return NULL;
}

static int number(const char *key, int fallback) { return setting(key) ? atoi(setting(key)) : fallback; }

// Writing. Two system calls for each node would cost a third of a small model's run, so both files are buffered, and
// flushed after each forward call and when llama.cpp crashes.

static char data_buffer[1 << 18], index_buffer[1 << 20];
static Trace *open_trace;

static bool flushed(Trace *trace) { return !fflush(trace->data) && !fflush(trace->index); }

static void on_crash(int number) {
    signal(number, SIG_DFL);
    flushed(open_trace);
    raise(number);
}

static void write_string(FILE *file, const char *text) {
    fputc('"', file);
    for (; *text; text++) fputc(*text < ' ' || *text > '~' || *text == '"' || *text == '\\' ? '?' : *text, file);
    fputc('"', file);
}

static void end_line(Trace *trace) {
    if (fputs("}\n", trace->index) < 0) stop(CANNOT_WRITE, "the index could not be written");
}

// Leaves the index line open for attributes. `sizes` is fastest first, as in ggml.
static void begin_record(Trace *trace, const char *name, const float *values, const int64_t *sizes, int rank) {
    size_t count = 1;
    for (int axis = 0; axis < rank; axis++) count *= sizes[axis];
    if (fwrite(values, sizeof(float), count, trace->data) != count) stop(CANNOT_WRITE, "the data could not be written");
    fputs("{\"name\": ", trace->index);
    write_string(trace->index, name);
    fprintf(trace->index, ", \"type\": \"float32\", \"offset\": %" PRId64 ", \"call\": %d, \"shape\": [", trace->offset,
            trace->call);
    for (int axis = rank - 1; axis >= 0; axis--) fprintf(trace->index, "%" PRId64 "%s", sizes[axis], axis ? ", " : "]");
    trace->offset += count * sizeof(float);
}

// Reading ggml's tensors.

static const char *bytes_of(Trace *trace, const struct ggml_tensor *tensor) {
    if (ggml_backend_buffer_is_host(tensor->view_src ? tensor->view_src->buffer : tensor->buffer)) return tensor->data;
    ggml_backend_tensor_get(tensor, reserve(&trace->fetched, ggml_nbytes(tensor)), 0, ggml_nbytes(tensor));
    return trace->fetched.bytes;
}

static void widen(enum ggml_type type, const char *source, size_t stride, float *target, int64_t count) {
    if (stride != ggml_type_size(type)) {
        for (int64_t i = 0; i < count; i++) widen(type, source + i * stride, ggml_type_size(type), target + i, 1);
    } else if (type == GGML_TYPE_F32) {
        memcpy(target, source, count * sizeof(float));
    } else if (type == GGML_TYPE_I32) {
        for (int64_t i = 0; i < count; i++) target[i] = ((const int32_t *)source)[i];
    } else {
        ggml_get_type_traits(type)->to_float(source, target, count);
    }
}

// The leading `sizes` of a view that starts at `bytes`, as dense floats.
static const float *gather(Trace *trace, enum ggml_type type, const char *bytes, const int64_t *sizes,
                           const size_t *strides) {
    float *values = reserve(&trace->gathered, sizes[0] * sizes[1] * sizes[2] * sizes[3] * sizeof(float));
    for (int64_t row = 0; row < sizes[1] * sizes[2] * sizes[3]; row++) {
        size_t start = row % sizes[1] * strides[1] + row / sizes[1] % sizes[2] * strides[2] +
                       row / sizes[1] / sizes[2] * strides[3];
        widen(type, bytes + start, strides[0], values + row * sizes[0], sizes[0]);
    }
    return values;
}

static bool is_cache(const struct ggml_tensor *tensor) {
    return tensor && (strstr(tensor->name, "cache_k_l") || strstr(tensor->name, "cache_v_l"));
}

// Whether it only shows all of its source in another shape.
static bool is_alias(const struct ggml_tensor *tensor) {
    return tensor->op == GGML_OP_RESHAPE || tensor->op == GGML_OP_PERMUTE || tensor->op == GGML_OP_TRANSPOSE ||
           (tensor->op == GGML_OP_VIEW && ggml_nelements(tensor) == ggml_nelements(tensor->src[0]));
}

static bool is_wanted(const struct ggml_tensor *tensor) {
    if (tensor->type == GGML_TYPE_I32 && strstr(tensor->name, "ffn_moe_topk")) return !ggml_is_empty(tensor);
    bool is_float = tensor->type == GGML_TYPE_F32 || tensor->type == GGML_TYPE_F16 || tensor->type == GGML_TYPE_BF16;
    // Stopping between a norm and its weight would break up the kernel that fuses them.
    bool is_bare_norm = tensor->op == GGML_OP_RMS_NORM || tensor->op == GGML_OP_NORM;
    return is_float && tensor->op != GGML_OP_NONE && !is_bare_norm && !is_alias(tensor) && !is_cache(tensor) &&
           !strstr(tensor->name, "mask") && !ggml_is_empty(tensor);
}

// This call's rows of the keys or values, `[tokens, heads, head size]`, from the view that `reader` reads.
static void record_cache(Trace *trace, const struct ggml_tensor *view, const struct ggml_tensor *reader) {
    // Outside flash attention, the values are stored with the keys' axis first.
    int keys = reader->op == GGML_OP_MUL_MAT && strstr(view->name, "cache_v_l") ? 0 : 1;
    if (view->ne[keys] < trace->first + trace->count) return;
    int64_t sizes[] = {view->ne[1 - keys], view->ne[2], trace->count, 1};
    size_t strides[] = {view->nb[1 - keys], view->nb[2], view->nb[keys], 0};
    const char *start = bytes_of(trace, view) + trace->first * view->nb[keys];
    begin_record(trace, view->name, gather(trace, view->type, start, sizes, strides), sizes, 3);
    fprintf(trace->index, ", \"op\": \"VIEW\", \"sources\": [], \"cache_type\": \"%s\"", ggml_type_name(view->type));
    end_line(trace);
}

static void record(Trace *trace, const struct ggml_tensor *tensor) {
    int64_t sizes[GGML_MAX_DIMS];
    memcpy(sizes, tensor->ne, sizeof sizes);
    bool is_scores = tensor->op == GGML_OP_MUL_MAT && strstr(tensor->src[0]->name, "cache_k_l");
    bool spans_keys = is_scores || tensor->op == GGML_OP_SOFT_MAX;
    // The cache is padded to hundreds of slots.
    if (spans_keys && sizes[0] > trace->first + trace->count) sizes[0] = trace->first + trace->count;
    const char *bytes = bytes_of(trace, tensor);
    bool is_dense = tensor->type == GGML_TYPE_F32 && ggml_is_contiguous(tensor) && !spans_keys;
    const float *values = is_dense ? (const float *)bytes : gather(trace, tensor->type, bytes, sizes, tensor->nb);
    begin_record(trace, tensor->name, values, sizes, ggml_n_dims(tensor) < 2 ? 2 : ggml_n_dims(tensor));
    fprintf(trace->index, ", \"op\": \"%s\", \"sources\": [", ggml_op_desc(tensor));
    for (int index = 0; index < GGML_MAX_SRC && tensor->src[index]; index++) {
        const struct ggml_tensor *source = tensor->src[index];
        while (is_alias(source)) source = source->src[0];
        fputs(index ? ", " : "", trace->index);
        write_string(trace->index, source->name);
    }
    fputc(']', trace->index);
    if (tensor->op == GGML_OP_SOFT_MAX) {
        float scale;
        memcpy(&scale, tensor->op_params, sizeof scale);
        if (scale > -1e30f && scale < 1e30f) fprintf(trace->index, ", \"scale\": %.9g", scale);
    }
    end_line(trace);
}

static bool on_node(struct ggml_tensor *tensor, bool ask, void *state) {
    if (ask) return is_wanted(tensor);
    Trace *trace = state;
    if (!trace->on_device && tensor->buffer && !ggml_backend_buffer_is_host(tensor->buffer)) {
        trace->on_device = true;
        fputs("{\"metadata\": {\"device\": ", trace->index);
        write_string(trace->index, ggml_backend_buffer_name(tensor->buffer));
        fputc('}', trace->index);
        end_line(trace);
    }
    if (tensor->op == GGML_OP_MUL_MAT || tensor->op == GGML_OP_FLASH_ATTN_EXT) {
        for (int index = 0; index < 3; index++) {
            if (is_cache(tensor->src[index])) record_cache(trace, tensor->src[index], tensor);
        }
    }
    record(trace, tensor);
    return true;
}

// Running.

static Input read_input(void) {
    Buffer lengths = {0}, tokens = {0};
    Input input = {0};
    for (int length; scanf("%d", &length) == 1;) {
        input.lengths = reserve(&lengths, (input.calls + 1) * sizeof(int));
        input.tokens = reserve(&tokens, (input.total + length) * sizeof(llama_token));
        input.lengths[input.calls++] = length;
        while (length--) {
            if (scanf("%" SCNd32, &input.tokens[input.total++]) != 1) stop(FAILED, "the input is cut short");
        }
    }
    return input;
}

static enum ggml_type cache_type(const char *key, enum ggml_type fallback) {
    if (!setting(key)) return fallback;
    for (int type = 0; type < GGML_TYPE_COUNT; type++) {
        const char *name = ggml_type_name((enum ggml_type)type);
        if (name && !strcmp(name, setting(key))) return (enum ggml_type)type;
    }
    stop(REFUSED, "this build does not know that cache type");
    return fallback;
}

static struct llama_context *new_context(struct llama_model *model, const Input *input, Trace *observer) {
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = (input->total + 255) / 256 * 256;
    params.n_batch = params.n_ubatch = number("batch_size", params.n_ubatch);
    params.n_threads = params.n_threads_batch = number("threads", params.n_threads);
    params.type_k = cache_type("cache_type_k", params.type_k);
    params.type_v = cache_type("cache_type_v", params.type_v);
    if (setting("flash_attention")) {
        params.flash_attn_type =
            number("flash_attention", 0) ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    }
    params.cb_eval = observer ? on_node : NULL;
    params.cb_eval_user_data = observer;
    struct llama_context *context = llama_init_from_model(model, params);
    if (!context) exit(REFUSED);
    return context;
}

static void record_logits(Trace *trace, struct llama_context *context, const char *name, int rows) {
    int64_t sizes[] = {llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context))), rows};
    begin_record(trace, name, llama_get_logits(context), sizes, 2);
    end_line(trace);
}

// One pass over the input. Only the first pass over it declares the calls.
static void run(struct llama_model *model, const Input *input, Trace *trace, bool captured, bool is_first) {
    struct llama_context *context = new_context(model, input, captured ? trace : NULL);
    struct llama_batch batch = llama_batch_init(input->total, 0, 1);
    trace->first = 0;
    for (trace->call = 0; trace->call < input->calls; trace->call++) {
        int count = batch.n_tokens = trace->count = input->lengths[trace->call];
        int outputs = count < number("outputs", 1) ? count : number("outputs", 1);
        for (int row = 0; row < count; row++) {
            batch.token[row] = input->tokens[trace->first + row];
            batch.pos[row] = trace->first + row;
            batch.n_seq_id[row] = 1;
            batch.seq_id[row][0] = 0;
            batch.logits[row] = row >= count - outputs;
        }
        if (is_first) {
            fprintf(trace->index, "{\"call\": %d, \"tokens\": [", trace->call);
            for (int row = 0; row < count; row++) fprintf(trace->index, "%s%d", row ? ", " : "", batch.token[row]);
            fputc(']', trace->index);
            end_line(trace);
        }
        if (!flushed(trace)) stop(CANNOT_WRITE, "the trace could not be written");
        if (llama_decode(context, batch)) stop(FAILED, "llama_decode failed");
        if (!captured) record_logits(trace, context, setting("uncaptured"), outputs);
        trace->first += count;
        puts(captured ? "captured" : "uncaptured");
        fflush(stdout);
    }
    if (!flushed(trace)) stop(CANNOT_WRITE, "the trace could not be written");
    llama_batch_free(batch);
    llama_free(context);
}

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    (void)unused;
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

int main(int count, char **values) {
    (void)count;
    arguments = values;
    Input input = read_input();
    Trace trace = {.index = fopen(setting("index"), "ab"), .data = fopen(setting("data"), "wb")};
    if (!trace.index || !trace.data) stop(CANNOT_WRITE, "the trace could not be opened");
    setvbuf(trace.data, data_buffer, _IOFBF, sizeof data_buffer);
    setvbuf(trace.index, index_buffer, _IOFBF, sizeof index_buffer);
    open_trace = &trace;
    const int crashes[] = {SIGSEGV, SIGBUS, SIGABRT, SIGILL, SIGFPE};
    for (size_t each = 0; each < sizeof crashes / sizeof *crashes; each++) signal(crashes[each], on_crash);

    llama_log_set(log_errors, NULL);
    // A build with loadable backends registers none by itself.
    if (!ggml_backend_reg_count()) ggml_backend_load_all_from_path(setting("libraries"));
    if (!ggml_backend_reg_count()) ggml_backend_load_all_from_path(setting("programs"));
    if (!ggml_backend_reg_count()) ggml_backend_load_all();
    llama_backend_init();
    struct llama_model_params params = llama_model_default_params();
    params.n_gpu_layers = number("gpu_layers", params.n_gpu_layers);
    struct llama_model *model = llama_model_load_from_file(setting("model"), params);
    if (!model) return REFUSED;

    bool captured = number("captured", 1);
    if (captured) run(model, &input, &trace, true, true);
    if (setting("uncaptured")) run(model, &input, &trace, false, !captured);
    llama_model_free(model);
    return 0;
}
