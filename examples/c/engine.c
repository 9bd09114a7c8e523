/* A small Llama engine, instrumented with layerdiff.h. It runs a folder with config.json and model.safetensors
 * (float32 or bfloat16), on the ids that layerdiff gives it:
 *
 *     layerdiff header > layerdiff.h
 *     cc -O3 -I. engine.c -o engine -lm
 *     layerdiff check --model FOLDER -- ./engine FOLDER
 *
 * Add -DWRONG_ROPE to see a fault found.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "layerdiff.h"

enum { MAX_TOKENS = 1024 };

static char *config, *checkpoint;
static int width, inner, heads, head_size, kv_width, layers, vocabulary;
static float epsilon, rope_base;

static void fail(const char *what, const char *name) {
    fprintf(stderr, "engine: %s %s\n", what, name);
    exit(1);
}

static void *allocate(size_t count, size_t size) {
    void *memory = calloc(count, size);
    if (!memory) fail("out of", "memory");
    return memory;
}

static char *read_file(const char *folder, const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "rb");
    if (!file || fseek(file, 0, SEEK_END)) fail("cannot open", path);
    size_t size = (size_t)ftell(file);
    char *bytes = allocate(size + 1, 1);
    rewind(file);
    if (fread(bytes, 1, size, file) != size) fail("cannot read", path);
    fclose(file);
    return bytes;
}

/* What follows "key": in some JSON. That is all the parsing that these two files need. */
static const char *value_of(const char *json, const char *key) {
    char quoted[256];
    snprintf(quoted, sizeof quoted, "\"%.200s\":", key);
    const char *found = strstr(json, quoted);
    if (!found) fail("the model has no", key);
    return found + strlen(quoted);
}

static double setting(const char *key) { return atof(value_of(config, key)); }

/* The weight `name` of a layer, or of the model if `layer` is negative, as float32. */
static float *load_weight(int layer, const char *name, size_t count) {
    char key[200];
    uint64_t header_size;
    if (layer < 0) snprintf(key, sizeof key, "%s.weight", name);
    else snprintf(key, sizeof key, "model.layers.%d.%s.weight", layer, name);
    memcpy(&header_size, checkpoint, 8);
    const char *entry = value_of(checkpoint + 8, key);
    const char *data = checkpoint + 8 + header_size + atoll(value_of(entry, "data_offsets") + 1);
    size_t size = !strncmp(value_of(entry, "dtype"), "\"BF16\"", 6) ? 2 : 4;
    if (size == 4 && strncmp(value_of(entry, "dtype"), "\"F32\"", 5)) fail("unsupported type of", key);
    float *values = allocate(count, sizeof(float));
    for (size_t i = 0; i < count; i++) memcpy((char *)(values + i) + 4 - size, data + i * size, size);
    return values;
}

typedef struct {
    float *attn_norm, *q, *k, *v, *o, *ffn_norm, *gate, *up, *down, *keys, *values;
} Layer;

static Layer load_layer(int layer) {
    size_t size = (size_t)width;
    return (Layer){
        load_weight(layer, "input_layernorm", size),
        load_weight(layer, "self_attn.q_proj", size * width),
        load_weight(layer, "self_attn.k_proj", size * kv_width),
        load_weight(layer, "self_attn.v_proj", size * kv_width),
        load_weight(layer, "self_attn.o_proj", size * width),
        load_weight(layer, "post_attention_layernorm", size),
        load_weight(layer, "mlp.gate_proj", size * inner),
        load_weight(layer, "mlp.up_proj", size * inner),
        load_weight(layer, "mlp.down_proj", size * inner),
        allocate(MAX_TOKENS * (size_t)kv_width, sizeof(float)),
        allocate(MAX_TOKENS * (size_t)kv_width, sizeof(float)),
    };
}

static float dot(const float *a, const float *b, int size) {
    float sum = 0;
    for (int i = 0; i < size; i++) sum += a[i] * b[i];
    return sum;
}

/* out [count, outputs] = in [count, inputs] times the transpose of weight [outputs, inputs] */
static void linear(float *out, const float *in, const float *weight, int count, int inputs, int outputs) {
    for (int o = 0; o < outputs; o++)
        for (int t = 0; t < count; t++) out[t * outputs + o] = dot(in + t * inputs, weight + (size_t)o * inputs, inputs);
}

static void rms_norm(float *out, const float *in, const float *weight, int count) {
    for (int t = 0; t < count; t++, in += width, out += width) {
        float scale = 1 / sqrtf(dot(in, in, width) / (float)width + epsilon);
        for (int i = 0; i < width; i++) out[i] = in[i] * scale * weight[i];
    }
}

static void rope(float *rows, int count, int size, int start) {
    for (int t = 0; t < count; t++)
        for (float *head = rows + t * size; head < rows + (t + 1) * size; head += head_size)
            for (int i = 0; i < head_size / 2; i++) {
#ifdef WRONG_ROPE
                float *a = head + 2 * i, *b = a + 1;
#else
                float *a = head + i, *b = a + head_size / 2;
#endif
                float angle = (float)(start + t) * powf(rope_base, -2.0f * (float)i / (float)head_size), first = *a;
                *a = first * cosf(angle) - *b * sinf(angle);
                *b = first * sinf(angle) + *b * cosf(angle);
            }
}

static void attend(float *out, const float *queries, const Layer *layer, int count, int start) {
    float weights[MAX_TOKENS];
    memset(out, 0, sizeof(float) * count * width);
    for (int t = 0; t < count; t++)
        for (int head = 0; head < heads; head++) {
            int own = t * width + head * head_size, shared = head / (width / kv_width) * head_size;
            float largest = -INFINITY, total = 0;
            for (int key = 0; key <= start + t; key++) {
                weights[key] = dot(queries + own, layer->keys + key * kv_width + shared, head_size) / sqrtf(head_size);
                largest = fmaxf(largest, weights[key]);
            }
            for (int key = 0; key <= start + t; key++) total += weights[key] = expf(weights[key] - largest);
            for (int key = 0; key <= start + t; key++)
                for (int i = 0; i < head_size; i++)
                    out[own + i] += weights[key] / total * layer->values[key * kv_width + shared + i];
        }
}

#define TRACE(name, data, size) layerdiff_rows(name, index, data, LAYERDIFF_F32, count, size)

/* `a`, `b` and `c` are scratch buffers, overwritten all the time: each tensor is recorded as soon as it is ready. */
static void run_layer(const Layer *layer, int index, float *x, float *a, float *b, float *c, int count, int start) {
    float *keys = layer->keys + start * kv_width, *values = layer->values + start * kv_width;
    rms_norm(a, x, layer->attn_norm, count);
    TRACE("attn_norm", a, width);
    linear(b, a, layer->q, count, width, width);
    linear(keys, a, layer->k, count, width, kv_width);
    linear(values, a, layer->v, count, width, kv_width);
    TRACE("q", b, width);
    TRACE("k", keys, kv_width);
    TRACE("v", values, kv_width);
    rope(b, count, width, start);
    rope(keys, count, kv_width, start);
    TRACE("q_rope", b, width);
    TRACE("k_rope", keys, kv_width);
    attend(a, b, layer, count, start);
    TRACE("attn", a, width);
    linear(b, a, layer->o, count, width, width);
    for (int i = 0; i < count * width; i++) x[i] += b[i];
    TRACE("attn_residual", x, width);

    rms_norm(a, x, layer->ffn_norm, count);
    linear(b, a, layer->gate, count, width, inner);
    linear(c, a, layer->up, count, width, inner);
    for (int i = 0; i < count * inner; i++) b[i] *= c[i] / (1 + expf(-b[i]));
    TRACE("ffn_act", b, inner);
    linear(a, b, layer->down, count, inner, width);
    for (int i = 0; i < count * width; i++) x[i] += a[i];
    TRACE("out", x, width);
}

int main(int argc, char **argv) {
    if (argc != 2) fail("usage:", "engine FOLDER");
    config = read_file(argv[1], "config.json");
    checkpoint = read_file(argv[1], "model.safetensors");
    width = (int)setting("hidden_size"), inner = (int)setting("intermediate_size");
    layers = (int)setting("num_hidden_layers"), vocabulary = (int)setting("vocab_size");
    heads = (int)setting("num_attention_heads"), head_size = width / heads;
    kv_width = (int)setting("num_key_value_heads") * head_size;
    epsilon = (float)setting("rms_norm_eps"), rope_base = (float)setting("rope_theta");

    size_t table_size = (size_t)vocabulary * width, scratch = MAX_TOKENS * (size_t)(inner > width ? inner : width);
    float *table = load_weight(-1, "model.embed_tokens", table_size), *final_norm = load_weight(-1, "model.norm", width);
    float *head = strstr(checkpoint + 8, "\"lm_head.weight\"") ? load_weight(-1, "lm_head", table_size) : table;
    float *x = allocate(4 * scratch, sizeof(float)), *a = x + scratch, *b = a + scratch, *c = b + scratch;
    float *logits = allocate(vocabulary, sizeof(float));
    Layer *stack = allocate(layers, sizeof(Layer));
    for (int index = 0; index < layers; index++) stack[index] = load_layer(index);
    layerdiff_rows("weights.model.norm.weight", LAYERDIFF_NO_LAYER, final_norm, LAYERDIFF_F32, 1, width);

    int32_t ids[MAX_TOKENS];
    int count;
    for (int start = 0; (count = layerdiff_next_call(ids, MAX_TOKENS - start)) > 0; start += count) {
        layerdiff_begin_call(ids, count);
        for (int t = 0; t < count; t++) {
            if (ids[t] < 0 || ids[t] >= vocabulary) fail("an id is outside", "the vocabulary");
            memcpy(x + t * width, table + (size_t)ids[t] * width, sizeof(float) * width);
        }
        layerdiff_rows("embed", LAYERDIFF_NO_LAYER, x, LAYERDIFF_F32, count, width);
        for (int index = 0; index < layers; index++) run_layer(stack + index, index, x, a, b, c, count, start);
        rms_norm(a, x + (count - 1) * width, final_norm, 1);
        linear(logits, a, head, 1, width, vocabulary);
        /* A single row is the call's last token. */
        layerdiff_rows("final_norm", LAYERDIFF_NO_LAYER, a, LAYERDIFF_F32, 1, width);
        layerdiff_rows("logits", LAYERDIFF_NO_LAYER, logits, LAYERDIFF_F32, 1, vocabulary);
    }
    if (count < 0) fail("too many ids in", "LAYERDIFF_TOKENS");
    return 0;
}
