/* layerdiff.h: records an inference engine's tensors for `layerdiff check`.
 *
 * C99 or C++, on Linux or macOS with GCC, Clang or nvcc. Include it in as many files as you like; there is nothing
 * to link. It does nothing unless LAYERDIFF_TRACE is set, and compiles to nothing under LAYERDIFF_DISABLE.
 *
 *     layerdiff_begin_call(ids, count);                                        once for each forward call
 *     layerdiff_rows("attn_norm", layer, x, LAYERDIFF_F32, count, width);      host memory
 *     layerdiff_cuda_rows("q", layer, q, LAYERDIFF_F16, count, width, stream); device memory
 *     layerdiff_flush();                                                       after the last call
 *
 * LAYERDIFF_TRACE       the folder to write
 * LAYERDIFF_MAX_TOKENS  record only positions below this
 * LAYERDIFF_FILTER      record only names that match one of these patterns, such as "embed,layers.0.*,*.out"
 * LAYERDIFF_MAX_VALUES  record only the first values of each row, or of each weight
 * LAYERDIFF_PRINT       if 1, print each tensor's min, max and mean on standard error
 * LAYERDIFF_STAGING_MB  memory for device copies that wait to be written (default 256)
 *
 * Every function may be called from any thread. A failure prints one line and ends the trace; the engine goes on.
 */
#ifndef LAYERDIFF_H
#define LAYERDIFF_H

#include <stdint.h>

typedef enum { LAYERDIFF_F32, LAYERDIFF_F16, LAYERDIFF_BF16, LAYERDIFF_I32 } layerdiff_type;

/* The `layer` of a name that is complete as it stands, such as "embed" or "logits". */
#define LAYERDIFF_NO_LAYER (-1)

#ifdef LAYERDIFF_DISABLE

/* Never defined: inside sizeof, arguments count as used and are not evaluated. */
int layerdiff_unused_(int, ...);
#define LAYERDIFF_IGNORE_(...) ((void)sizeof(layerdiff_unused_(0, __VA_ARGS__)))
#define layerdiff_enabled() 0
#define layerdiff_next_call(...) ((int)(0 * sizeof(layerdiff_unused_(0, __VA_ARGS__))))
#define layerdiff_begin_call LAYERDIFF_IGNORE_
#define layerdiff_begin_batch LAYERDIFF_IGNORE_
#define layerdiff_record LAYERDIFF_IGNORE_
#define layerdiff_rows LAYERDIFF_IGNORE_
#define layerdiff_cuda_record LAYERDIFF_IGNORE_
#define layerdiff_cuda_rows LAYERDIFF_IGNORE_
#define layerdiff_flush() ((void)0)

#else

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

/* ---- The interface ------------------------------------------------------------------------------------------ */

/* Whether tensors are being recorded. */
static inline int layerdiff_enabled(void);

/* Copies the ids of the next forward call in LAYERDIFF_TOKENS, which `layerdiff check -- COMMAND` sets, and returns
 * their number: 0 after the last call, or -1 if they do not fit or are no ids. */
static inline int layerdiff_next_call(int32_t *tokens, int capacity);

/* Starts a forward call on these ids (in host memory). What is recorded next belongs to it. */
static inline void layerdiff_begin_call(const int32_t *tokens, int count);

/* Starts a forward call on several sequences. `tokens` and `sequences` are [batch, count], where `batch` is 1 if the
 * sequences are packed. `sequences` numbers the sequence of each token from 0, and is -1 at padding. Record tensors
 * with a row for each of them, padding included. LAYERDIFF_MAX_TOKENS does not apply. */
static inline void layerdiff_begin_batch(const int32_t *tokens, const int32_t *sequences, int batch, int count);

/* Records a tensor as "layers.LAYER.NAME". It is copied before this returns.
 *   shape      up to 4 sizes, slowest first: [tokens, width], [tokens, heads, head size], or [width] for one token.
 *              "scores" and "probs" are [heads, queries, keys].
 *   strides    in elements, or NULL if the tensor is contiguous
 *   positions  of each token, or NULL if the rows are the call's tokens, or its last one */
static inline void layerdiff_record(const char *name, int layer, const void *data, layerdiff_type type, int rank,
                                    const int64_t *shape, const int64_t *strides, const int32_t *positions);

/* The same for contiguous [rows, width]. */
static inline void layerdiff_rows(const char *name, int layer, const void *data, layerdiff_type type, int64_t rows,
                                  int64_t width);

/* Waits for device copies and writes them. Call it before cudaDeviceReset; a normal exit calls it too. */
static inline void layerdiff_flush(void);

/* ---- State -------------------------------------------------------------------------------------------------- */

#define LAYERDIFF_SIGNATURE_ "{\"format\": \"layerdiff-trace\""

/* What will be written of one tensor: [heads, rows, columns], where a column is an index into the `inner` axes. */
typedef struct layerdiff_entry_ {
    struct layerdiff_entry_ *next;
    char name[256];
    layerdiff_type type;
    int has_heads, has_rows, has_positions, cut;
    int64_t call, heads, rows, columns, head_stride, row_stride, inner[3], inner_strides[3];
    int32_t *positions;
    const char *data; /* the values, or their copy while they wait */
    size_t size;      /* of that copy */
    void *event;      /* set if that copy is on the device */
} layerdiff_entry_;

typedef struct {
    int started, active, print, index, data, warned_of_graph;
    int64_t max_tokens, max_values, staging_limit, index_size, data_size, calls, first_position, count;
    size_t token_cursor, waiting_size;
    char *filter, *staging;
    layerdiff_entry_ *first_waiting, *last_waiting;
    void (*drain)(void); /* set by the CUDA path, which only some of the engine's files can compile */
} layerdiff_state_;

#ifdef __cplusplus
extern "C" {
#endif
/* Weak, so that all the files of a program share one copy. */
extern layerdiff_state_ layerdiff_shared_;
extern pthread_mutex_t layerdiff_mutex_;
__attribute__((weak, visibility("default"))) layerdiff_state_ layerdiff_shared_;
__attribute__((weak, visibility("default"))) pthread_mutex_t layerdiff_mutex_ = PTHREAD_MUTEX_INITIALIZER;
#ifdef __cplusplus
}
#endif

/* ---- Files -------------------------------------------------------------------------------------------------- */

static inline void layerdiff_stop_(const char *cause) {
    if (layerdiff_shared_.active) fprintf(stderr, "layerdiff: %s. Nothing more is recorded.\n", cause);
    __atomic_store_n(&layerdiff_shared_.active, 0, __ATOMIC_RELAXED);
}

static inline int layerdiff_write_(int file, int64_t *file_size, const char *bytes, size_t size) {
    struct rlimit limit;
    /* Past this limit a write does not fail: it kills the process. */
    if (!getrlimit(RLIMIT_FSIZE, &limit) && limit.rlim_cur != RLIM_INFINITY &&
        (rlim_t)*file_size + size > limit.rlim_cur) {
        errno = EFBIG;
        return 0;
    }
    while (size) {
        ssize_t written = write(file, bytes, size < (1u << 30) ? size : (1u << 30));
        if (written < 0 && errno == EINTR) continue;
        if (written <= 0) return 0;
        bytes += written;
        size -= (size_t)written;
        *file_size += written;
    }
    return 1;
}

/* Ends the trace, and says so in the index if there is room, lest it be taken for a whole run. */
static inline void layerdiff_fail_(const char *cause) {
    layerdiff_state_ *state = &layerdiff_shared_;
    char line[300];
    int size = snprintf(line, sizeof line, "{\"stopped\": \"%.200s\"}\n", cause);
    if (state->active) layerdiff_write_(state->index, &state->index_size, line, (size_t)size);
    layerdiff_stop_(cause);
}

/* A line of the index. One write for each line means that a kill can cut only the last. */
typedef struct {
    char *text;
    size_t size, capacity;
} layerdiff_line_;

static inline layerdiff_line_ layerdiff_new_line_(int64_t numbers) {
    layerdiff_line_ line;
    line.size = 0;
    line.capacity = 1024 + 13 * (size_t)numbers;
    line.text = (char *)malloc(line.capacity);
    return line;
}

__attribute__((format(printf, 2, 3))) static inline void layerdiff_add_(layerdiff_line_ *line, const char *format, ...) {
    va_list arguments;
    if (!line->text) return;
    va_start(arguments, format);
    line->size += (size_t)vsnprintf(line->text + line->size, line->capacity - line->size, format, arguments);
    va_end(arguments);
}

static inline void layerdiff_add_list_(layerdiff_line_ *line, const char *key, const int32_t *values, int64_t count) {
    layerdiff_add_(line, ", \"%s\": [", key);
    for (int64_t i = 0; i < count; i++) layerdiff_add_(line, i ? ",%ld" : "%ld", (long)values[i]);
    layerdiff_add_(line, "]");
}

static inline void layerdiff_end_line_(layerdiff_line_ *line) {
    layerdiff_state_ *state = &layerdiff_shared_;
    layerdiff_add_(line, "}\n");
    if (!line->text) layerdiff_fail_("out of memory");
    if (state->active && !layerdiff_write_(state->index, &state->index_size, line->text, line->size))
        layerdiff_stop_(strerror(errno));
    free(line->text);
}

static inline int64_t layerdiff_setting_(const char *name, int64_t fallback) {
    const char *text = getenv(name);
    char *end;
    if (!text || !*text) return fallback;
    long long value = strtoll(text, &end, 10);
    if (!*end && value >= 0 && value <= INT32_MAX) return value ? value : fallback;
    fprintf(stderr, "layerdiff: %s=%s is not a whole number, and is ignored.\n", name, text);
    return fallback;
}

/* Whether another process holds the file. If not, this one now does. */
static inline int layerdiff_in_use_(int file) {
    struct flock lock;
    memset(&lock, 0, sizeof lock);
    lock.l_type = F_WRLCK;
    return fcntl(file, F_SETLK, &lock) && (errno == EAGAIN || errno == EACCES);
}

/* Returns why the folder cannot be used, or NULL. Only an older trace is ever replaced. */
static inline const char *layerdiff_open_(const char *folder) {
    layerdiff_state_ *state = &layerdiff_shared_;
    char index_path[4096], data_path[4096], start[sizeof LAYERDIFF_SIGNATURE_] = "";
    if (strlen(folder) > 4000) return "the path is too long";
    snprintf(index_path, sizeof index_path, "%s/index.jsonl", folder);
    snprintf(data_path, sizeof data_path, "%s/data.bin", folder);
    for (char *slash = index_path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        if (access(index_path, F_OK) && mkdir(index_path, 0777) && errno != EEXIST) return strerror(errno);
    }
    const char *refusal = NULL;
    int older = open(index_path, O_RDWR);
    if (older < 0) {
        if (errno != ENOENT) return strerror(errno);
        if (!access(data_path, F_OK)) return "it holds a data.bin that is not of a trace";
    } else if (layerdiff_in_use_(older)) {
        refusal = "another process is recording there";
    } else if (read(older, start, sizeof start - 1) > 0 && strcmp(start, LAYERDIFF_SIGNATURE_)) {
        refusal = "it holds an index.jsonl that is not of a trace";
    } else {
        unlink(data_path);
        unlink(index_path);
    }
    /* New files, since the old ones may be links. O_EXCL follows none. */
    if (!refusal && ((state->index = open(index_path, O_WRONLY | O_CREAT | O_EXCL, 0666)) < 0 ||
                     layerdiff_in_use_(state->index) ||
                     (state->data = open(data_path, O_WRONLY | O_CREAT | O_EXCL, 0666)) < 0))
        refusal = strerror(errno);
    if (older >= 0) close(older);
    return refusal;
}

static inline void layerdiff_start_(void) {
    layerdiff_state_ *state = &layerdiff_shared_;
    const char *folder = getenv("LAYERDIFF_TRACE"), *filter = getenv("LAYERDIFF_FILTER");
    if (!folder || !*folder) return;
    const char *refusal = layerdiff_open_(folder);
    if (refusal) {
        fprintf(stderr, "layerdiff: cannot record in %s: %s. Choose another LAYERDIFF_TRACE.\n", folder, refusal);
        return;
    }
    state->max_tokens = layerdiff_setting_("LAYERDIFF_MAX_TOKENS", INT64_MAX);
    state->max_values = layerdiff_setting_("LAYERDIFF_MAX_VALUES", INT64_MAX);
    state->staging_limit = layerdiff_setting_("LAYERDIFF_STAGING_MB", 256) << 20;
    state->print = layerdiff_setting_("LAYERDIFF_PRINT", 0) != 0;
    if (filter && *filter && (state->filter = (char *)calloc(strlen(filter) + 2, 1)))
        for (char *next = state->filter; *filter; filter++) { /* patterns that end in 0, then another 0 */
            if (*filter != ',' && *filter != ' ') *next++ = *filter;
            else if (next > state->filter && next[-1]) next++;
        }
    __atomic_store_n(&state->active, 1, __ATOMIC_RELAXED);
    layerdiff_line_ line = layerdiff_new_line_(0);
    layerdiff_add_(&line, LAYERDIFF_SIGNATURE_ ", \"version\": 1, \"metadata\": {}");
    layerdiff_end_line_(&line);
}

/* Returns errno, for layerdiff_unlock_ to put back. */
static inline int layerdiff_lock_(void) {
    int saved = errno;
    pthread_mutex_lock(&layerdiff_mutex_);
    return saved;
}

static inline void layerdiff_unlock_(int saved) {
    pthread_mutex_unlock(&layerdiff_mutex_);
    errno = saved;
}

/* ---- Tensors ------------------------------------------------------------------------------------------------ */

static inline size_t layerdiff_element_size_(layerdiff_type type) {
    return type == LAYERDIFF_F16 || type == LAYERDIFF_BF16 ? 2 : 4;
}

static inline double layerdiff_value_(const char *bytes, layerdiff_type type) {
    uint32_t word = 0;
    uint16_t half;
    float value;
    if (layerdiff_element_size_(type) == 4) {
        memcpy(&word, bytes, 4);
        if (type == LAYERDIFF_I32) return (int32_t)word;
    } else {
        memcpy(&half, bytes, 2);
        word = (uint32_t)half << 16;
        if (type == LAYERDIFF_F16) {
            uint32_t exponent = half >> 10 & 31u, fraction = half & 1023u;
            if (!exponent) return (half >> 15 ? -1.0 : 1.0) * fraction / 16777216.0;
            word = (word & 0x80000000u) | (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
        }
    }
    memcpy(&value, &word, 4);
    return (double)value;
}

static inline int layerdiff_wanted_(const char *name) {
    const char *pattern = layerdiff_shared_.filter;
    if (!pattern || !strcmp(name, "tokens") || !strcmp(name, "sequence")) return 1;
    for (; *pattern; pattern += strlen(pattern) + 1)
        if (!fnmatch(pattern, name, 0)) return 1;
    return 0;
}

/* Keeps the leading rows that are within the token limit. */
static inline void layerdiff_limit_rows_(layerdiff_entry_ *entry, const int32_t *given) {
    const layerdiff_state_ *state = &layerdiff_shared_;
    int64_t stop = state->first_position + state->count, kept = 0;
    int64_t first = state->calls && entry->rows <= stop ? stop - entry->rows : 0;
    for (; kept < entry->rows; kept++) {
        entry->positions[kept] = given ? given[kept] : (int32_t)(first + kept);
        if (entry->positions[kept] >= state->max_tokens) break;
    }
    entry->has_positions = given || kept < entry->rows;
    entry->rows = kept;
}

/* Decides what to keep of a tensor. Returns NULL if that is nothing. */
static inline layerdiff_entry_ *layerdiff_plan_(const char *name, int layer, const void *data, layerdiff_type type,
                                                int rank, const int64_t *shape, const int64_t *strides,
                                                const int32_t *positions) {
    const layerdiff_state_ *state = &layerdiff_shared_;
    layerdiff_entry_ plan, *entry;
    int64_t steps[4], count = 1;
    int valid = name && shape && rank >= 1 && rank <= 4 && (unsigned)type <= (unsigned)LAYERDIFF_I32, axis = 0;
    if (!state->active) return NULL;
    for (int i = rank - 1; valid && i >= 0; i--) {
        steps[i] = strides ? strides[i] : count;
        valid = shape[i] >= 0 && steps[i] >= 0 && !__builtin_mul_overflow(count, shape[i], &count);
    }
    if (valid && !count) return NULL;
    if (!valid || !data || count > INT64_MAX / 8) {
        fprintf(stderr, "layerdiff: %s was skipped. It needs data, a type, and 1 to 4 sizes and strides of at least 0.\n",
                name ? name : "a tensor with no name");
        return NULL;
    }
    memset(&plan, 0, sizeof plan);
    if (layer < 0) snprintf(plan.name, sizeof plan.name, "%.200s", name);
    else snprintf(plan.name, sizeof plan.name, "layers.%d.%.200s", layer, name);
    for (char *each = plan.name; *each; each++) /* what JSON would need escaped */
        if (*each == '"' || *each == '\\' || (unsigned char)*each < 32 || (unsigned char)*each > 126) *each = '_';
    if (!layerdiff_wanted_(plan.name)) return NULL;

    const char *role = strrchr(plan.name, '.') ? strrchr(plan.name, '.') + 1 : plan.name;
    int is_weight = !strncmp(plan.name, "weights.", 8);
    int is_input = !strcmp(plan.name, "tokens") || !strcmp(plan.name, "sequence");
    plan.type = type;
    plan.data = (const char *)data;
    plan.call = is_weight ? -1 : state->calls - 1;
    plan.heads = plan.rows = plan.columns = 1;
    plan.has_heads = rank == 3 && (!strcmp(role, "scores") || !strcmp(role, "probs"));
    plan.has_rows = !is_weight && !is_input && (rank > 1 || type == LAYERDIFF_I32);
    if (plan.has_heads) plan.heads = shape[axis], plan.head_stride = steps[axis++];
    if (plan.has_rows || rank == 4) plan.rows = shape[axis], plan.row_stride = steps[axis++];
    for (int i = 2, from = rank - 1; i >= 0; i--, from--) {
        plan.inner[i] = from >= axis ? shape[from] : 1;
        plan.inner_strides[i] = from >= axis ? steps[from] : 0;
        plan.columns *= plan.inner[i];
    }
    plan.cut = !plan.has_heads && !is_input && plan.columns > state->max_values;
    if (plan.cut) plan.columns = state->max_values;

    if (!(entry = (layerdiff_entry_ *)malloc(sizeof plan + (size_t)plan.rows * sizeof(int32_t)))) {
        layerdiff_fail_("out of memory");
        return NULL;
    }
    *entry = plan;
    entry->positions = (int32_t *)(entry + 1);
    if (!is_weight && !is_input) layerdiff_limit_rows_(entry, positions);
    if (entry->rows) return entry;
    free(entry);
    return NULL;
}

static inline int64_t layerdiff_column_offset_(const layerdiff_entry_ *entry, int64_t column) {
    return column / entry->inner[2] / entry->inner[1] * entry->inner_strides[0] +
           column / entry->inner[2] % entry->inner[1] * entry->inner_strides[1] +
           column % entry->inner[2] * entry->inner_strides[2];
}

/* The kept values, contiguous, in memory for the caller to free. */
static inline char *layerdiff_gather_(layerdiff_entry_ *entry, const char *source) {
    size_t element = layerdiff_element_size_(entry->type);
    int64_t run = entry->inner_strides[2] == 1 ? entry->inner[2] : 1;
    entry->size = (size_t)(entry->heads * entry->rows * entry->columns) * element;
    char *values = (char *)malloc(entry->size), *next = values;
    if (!values) layerdiff_fail_("out of memory");
    for (int64_t head = 0; values && head < entry->heads; head++)
        for (int64_t row = 0; row < entry->rows; row++)
            for (int64_t column = 0; column < entry->columns; column += run) {
                int64_t at = head * entry->head_stride + row * entry->row_stride + layerdiff_column_offset_(entry, column);
                size_t size = (size_t)(run < entry->columns - column ? run : entry->columns - column) * element;
                memcpy(next, source + (size_t)at * element, size);
                next += size;
            }
    return values;
}

static inline void layerdiff_print_(const layerdiff_entry_ *entry, const char *values) {
    size_t element = layerdiff_element_size_(entry->type), count = entry->size / element;
    double smallest = layerdiff_value_(values, entry->type), largest = smallest, sum = 0;
    for (size_t i = 0; i < count; i++) {
        double value = layerdiff_value_(values + i * element, entry->type);
        smallest = value < smallest ? value : smallest;
        largest = value > largest ? value : largest;
        sum += value;
    }
    fprintf(stderr, "[layerdiff] %s%s min=%.6g max=%.6g mean=%.6g\n", entry->name,
            entry->cut || entry->has_positions ? " (part)" : "", smallest, largest, sum / (double)count);
}

/* Writes gathered values and then their line, so that the index never names data that is missing. Frees both. */
static inline void layerdiff_emit_(layerdiff_entry_ *entry, char *values) {
    static const char *const types[] = {"float32", "float16", "bfloat16", "int32"};
    layerdiff_state_ *state = &layerdiff_shared_;
    int64_t offset = state->data_size;
    if (values && state->active && !layerdiff_write_(state->data, &state->data_size, values, entry->size))
        layerdiff_fail_(strerror(errno));
    if (values && state->active) {
        layerdiff_line_ line = layerdiff_new_line_(entry->rows);
        layerdiff_add_(&line, "{\"name\": \"%s\", \"type\": \"%s\", \"shape\": [", entry->name, types[entry->type]);
        if (entry->has_heads) layerdiff_add_(&line, "%lld, ", (long long)entry->heads);
        if (entry->has_rows || entry->rows > 1) layerdiff_add_(&line, "%lld, ", (long long)entry->rows);
        for (int i = 0; i < 2 && !entry->cut; i++)
            if (entry->inner[i] > 1) layerdiff_add_(&line, "%lld, ", (long long)entry->inner[i]);
        layerdiff_add_(&line, "%lld], \"offset\": %lld", (long long)(entry->cut ? entry->columns : entry->inner[2]),
                       (long long)offset);
        if (entry->call >= 0) layerdiff_add_(&line, ", \"call\": %lld", (long long)entry->call);
        if (entry->has_positions) layerdiff_add_list_(&line, "positions", entry->positions, entry->rows);
        if (entry->cut) layerdiff_add_(&line, ", \"cut\": true");
        layerdiff_end_line_(&line);
        if (state->print) layerdiff_print_(entry, values);
    }
    free(values);
    free(entry);
}

static inline void layerdiff_enqueue_(layerdiff_entry_ *entry) {
    layerdiff_state_ *state = &layerdiff_shared_;
    *(state->first_waiting ? &state->last_waiting->next : &state->first_waiting) = entry;
    state->last_waiting = entry;
    state->waiting_size += (entry->size + 255) / 256 * 256;
}

static inline int layerdiff_fits_(size_t size) {
    return layerdiff_shared_.waiting_size + size <= (size_t)layerdiff_shared_.staging_limit;
}

/* ---- The interface's functions ------------------------------------------------------------------------------ */

static inline int layerdiff_enabled(void) {
    layerdiff_state_ *state = &layerdiff_shared_;
    if (!__atomic_load_n(&state->started, __ATOMIC_ACQUIRE)) {
        int saved = layerdiff_lock_();
        if (!state->started) layerdiff_start_();
        __atomic_store_n(&state->started, 1, __ATOMIC_RELEASE);
        layerdiff_unlock_(saved);
    }
    return __atomic_load_n(&state->active, __ATOMIC_RELAXED);
}

static inline int layerdiff_next_call(int32_t *tokens, int capacity) {
    const char *all = getenv("LAYERDIFF_TOKENS");
    int saved = layerdiff_lock_(), count = 0;
    const char *next = all ? all + layerdiff_shared_.token_cursor : "";
    while (*next && count >= 0) {
        char *end;
        long id = strtol(next, &end, 10);
        if (end == next || count >= capacity || (*end && *end != ',' && *end != ';')) {
            count = -1;
        } else {
            tokens[count++] = (int32_t)id;
            next = *end ? end + 1 : end;
            if (*end == ';') break;
        }
    }
    if (count > 0) layerdiff_shared_.token_cursor = (size_t)(next - all);
    layerdiff_unlock_(saved);
    return count;
}

static inline void layerdiff_begin_call(const int32_t *tokens, int count) {
    layerdiff_state_ *state = &layerdiff_shared_;
    if (!layerdiff_enabled()) return;
    int saved = layerdiff_lock_();
    if (!tokens || count < 1) {
        layerdiff_fail_("layerdiff_begin_call needs at least one token");
    } else {
        state->first_position += state->count;
        state->count = count;
        if (state->first_position < state->max_tokens) {
            layerdiff_line_ line = layerdiff_new_line_(count);
            layerdiff_add_(&line, "{\"call\": %lld", (long long)state->calls++);
            layerdiff_add_list_(&line, "tokens", tokens, count);
            layerdiff_end_line_(&line);
        }
    }
    layerdiff_unlock_(saved);
}

static inline void layerdiff_record(const char *name, int layer, const void *data, layerdiff_type type, int rank,
                                    const int64_t *shape, const int64_t *strides, const int32_t *positions) {
    layerdiff_state_ *state = &layerdiff_shared_;
    if (!layerdiff_enabled()) return;
    int saved = layerdiff_lock_();
    layerdiff_entry_ *entry = layerdiff_plan_(name, layer, data, type, rank, shape, strides, positions);
    if (entry) {
        char *values = layerdiff_gather_(entry, entry->data);
        if (state->first_waiting && !layerdiff_fits_(entry->size)) state->drain();
        entry->data = values;
        /* Behind device copies it waits its turn, so that the trace keeps the order of execution. */
        if (state->first_waiting) layerdiff_enqueue_(entry);
        else layerdiff_emit_(entry, values);
    }
    layerdiff_unlock_(saved);
}

static inline void layerdiff_rows(const char *name, int layer, const void *data, layerdiff_type type, int64_t rows,
                                  int64_t width) {
    const int64_t shape[2] = {rows, width};
    layerdiff_record(name, layer, data, type, 2, shape, NULL, NULL);
}

static inline void layerdiff_begin_batch(const int32_t *tokens, const int32_t *sequences, int batch, int count) {
    if (!layerdiff_enabled()) return;
    int saved = layerdiff_lock_();
    layerdiff_shared_.max_tokens = INT64_MAX; /* the leading rows are no longer the first positions */
    layerdiff_unlock_(saved);
    layerdiff_begin_call(tokens, batch > 0 && count > 0 && batch <= INT32_MAX / count ? batch * count : 0);
    layerdiff_rows("tokens", LAYERDIFF_NO_LAYER, tokens, LAYERDIFF_I32, batch, count);
    layerdiff_rows("sequence", LAYERDIFF_NO_LAYER, sequences, LAYERDIFF_I32, batch, count);
}

static inline void layerdiff_flush(void) {
    int saved = layerdiff_lock_();
    if (layerdiff_shared_.first_waiting) layerdiff_shared_.drain();
    layerdiff_unlock_(saved);
}

/* ---- CUDA: under nvcc, or with LAYERDIFF_CUDA defined ------------------------------------------------------- */

#if defined(__CUDACC__) || defined(LAYERDIFF_CUDA)
#include <cuda_runtime_api.h>

static inline int layerdiff_cuda_ok_(cudaError_t status) {
    if (status == cudaSuccess) return 1;
    layerdiff_fail_(cudaGetErrorString(status));
    cudaGetLastError(); /* or the engine's next check would take this error for its own */
    return 0;
}

/* Moves `entry->size` bytes to the host on `stream`, waits for them, and writes them. */
static inline void layerdiff_cuda_emit_(layerdiff_entry_ *entry, cudaStream_t stream) {
    char *copy = (char *)malloc(entry->size);
    if (!copy) layerdiff_fail_("out of memory");
    int copied = layerdiff_shared_.active &&
                 layerdiff_cuda_ok_(cudaMemcpyAsync(copy, entry->data, entry->size, cudaMemcpyDefault, stream)) &&
                 layerdiff_cuda_ok_(cudaStreamSynchronize(stream));
    layerdiff_emit_(entry, copied ? layerdiff_gather_(entry, copy) : NULL);
    free(copy);
}

static inline void layerdiff_cuda_drain_(void) {
    layerdiff_state_ *state = &layerdiff_shared_;
    /* Relaxed, and on a stream of its own: otherwise waiting would break a graph capture that is under way. */
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaStream_t stream = NULL;
    cudaThreadExchangeStreamCaptureMode(&mode);
    layerdiff_cuda_ok_(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    for (layerdiff_entry_ *entry; (entry = state->first_waiting);) {
        state->first_waiting = entry->next;
        if (entry->event) {
            layerdiff_cuda_ok_(cudaEventSynchronize((cudaEvent_t)entry->event));
            cudaEventDestroy((cudaEvent_t)entry->event);
            layerdiff_cuda_emit_(entry, stream);
        } else {
            layerdiff_emit_(entry, (char *)entry->data);
        }
    }
    state->waiting_size = 0;
    if (stream) cudaStreamDestroy(stream);
    cudaThreadExchangeStreamCaptureMode(&mode);
}

static inline void layerdiff_cuda_exit_(void) {
    layerdiff_state_ *state = &layerdiff_shared_;
    int saved = layerdiff_lock_();
    if (state->first_waiting) state->drain();
    __atomic_store_n(&state->active, 0, __ATOMIC_RELAXED);
    layerdiff_unlock_(saved);
}

/* Copies what the kept values span into the staging memory, in the stream's order. The host unpicks the strides. */
static inline void layerdiff_cuda_stage_(layerdiff_entry_ *entry, cudaStream_t stream) {
    layerdiff_state_ *state = &layerdiff_shared_;
    size_t element = layerdiff_element_size_(entry->type);
    int64_t span = 1, columns = entry->columns;
    for (int i = 2; i >= 0; i--) {
        span += ((columns < entry->inner[i] ? columns : entry->inner[i]) - 1) * entry->inner_strides[i];
        columns = (columns + entry->inner[i] - 1) / entry->inner[i];
    }
    size_t whole = (size_t)((entry->heads - 1) * entry->head_stride + (entry->rows - 1) * entry->row_stride + span);
    size_t pitch = (size_t)entry->row_stride * element, width = (size_t)span * element;
    int by_rows = entry->heads == 1 && pitch > width && pitch <= INT32_MAX;
    entry->size = by_rows ? (size_t)entry->rows * width : whole * element;
    if (state->first_waiting && !layerdiff_fits_(entry->size)) state->drain();
    if (!layerdiff_fits_(entry->size)) { /* larger than all the staging memory */
        entry->size = whole * element;
        layerdiff_cuda_emit_(entry, stream);
        return;
    }
    if (!state->staging && layerdiff_cuda_ok_(cudaMalloc((void **)&state->staging, (size_t)state->staging_limit))) {
        state->drain = layerdiff_cuda_drain_;
        atexit(layerdiff_cuda_exit_); /* registered after CUDA's own clean-up, so it runs before it */
    }
    cudaEvent_t event = NULL;
    char *slot = state->active ? state->staging + state->waiting_size : NULL;
    if (slot &&
        layerdiff_cuda_ok_(by_rows ? cudaMemcpy2DAsync(slot, width, entry->data, pitch, width, (size_t)entry->rows,
                                                       cudaMemcpyDefault, stream)
                                   : cudaMemcpyAsync(slot, entry->data, entry->size, cudaMemcpyDefault, stream)) &&
        layerdiff_cuda_ok_(cudaEventCreateWithFlags(&event, cudaEventDisableTiming)) &&
        layerdiff_cuda_ok_(cudaEventRecord(event, stream))) {
        if (by_rows) entry->row_stride = span;
        entry->data = slot;
        entry->event = event;
        layerdiff_enqueue_(entry);
    } else {
        free(entry);
    }
}

/* layerdiff_record for device memory. It queues a copy on `stream` and returns, so later work on that stream may
 * reuse the buffer. It waits only when the staging memory is full. `shape`, `strides` and `positions` are on the
 * host. While `stream` is being captured into a graph it records nothing, and says so. */
static inline void layerdiff_cuda_record(const char *name, int layer, const void *data, layerdiff_type type, int rank,
                                         const int64_t *shape, const int64_t *strides, const int32_t *positions,
                                         cudaStream_t stream) {
    layerdiff_state_ *state = &layerdiff_shared_;
    enum cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    if (!layerdiff_enabled()) return;
    int saved = layerdiff_lock_();
    layerdiff_entry_ *entry = layerdiff_plan_(name, layer, data, type, rank, shape, strides, positions);
    if (entry && layerdiff_cuda_ok_(cudaStreamIsCapturing(stream, &capture)) && capture == cudaStreamCaptureStatusNone) {
        cudaThreadExchangeStreamCaptureMode(&mode);
        layerdiff_cuda_stage_(entry, stream);
        cudaThreadExchangeStreamCaptureMode(&mode);
    } else {
        free(entry);
    }
    if (capture != cudaStreamCaptureStatusNone && !state->warned_of_graph) {
        const char *warning = "Tensors inside a CUDA graph cannot be recorded. Turn graphs off while tracing.";
        layerdiff_line_ line = layerdiff_new_line_(0);
        state->warned_of_graph = 1;
        fprintf(stderr, "layerdiff: %s\n", warning);
        layerdiff_add_(&line, "{\"gap\": \"%s\"", warning);
        layerdiff_end_line_(&line);
    }
    layerdiff_unlock_(saved);
}

static inline void layerdiff_cuda_rows(const char *name, int layer, const void *data, layerdiff_type type, int64_t rows,
                                       int64_t width, cudaStream_t stream) {
    const int64_t shape[2] = {rows, width};
    layerdiff_cuda_record(name, layer, data, type, 2, shape, NULL, NULL, stream);
}

#endif /* CUDA */
#endif /* LAYERDIFF_DISABLE */
#endif /* LAYERDIFF_H */
